//! What the parameters do to an answer.

use serde_json::{Value, json};

use super::client::*;
use crate::support::*;

const TEMPLATE: &str = "{% for m in messages %}{% if m.role == 'system' %}It was {% endif %}{{ m.content }}{% endfor %}\
                        {% if add_generation_prompt %}, fog{% endif %}";

/// A greedy request whose answer the built-in model is sure of.
fn fog(sandbox: &Sandbox) -> Value {
    json!({"prompt": stories(sandbox, 1)[0].split_inclusive("fog").next(), "max_tokens": 5, "temperature": 0})
}

#[test]
fn every_format_answers_as_generate_does() {
    let sandbox = Sandbox::new();
    sandbox.succeed(&format!("{QUICK} --format packed --output sparse"));
    sandbox.succeed(&format!("quantize {QUICK} --output int4"));
    sandbox.succeed("convert sparse tb --format tb");
    for model in ["tiny", "sparse", "int4", "tb/model.tbm"] {
        let (server, alone) =
            (Server::start(&sandbox, model), sandbox.continue_story(&format!("{model} --max-tokens 5"), "fog"));
        let answer = server.ask("completions", &with(&fog(&sandbox), json!({"model": model})));
        assert_eq!((text(&answer), &alone["text"]), (" came down, so the", &answer["choices"][0]["text"]));
        let prompt = alone["prompt_tokens"].as_u64().unwrap();
        assert_eq!(
            answer["usage"],
            json!({"prompt_tokens": prompt, "completion_tokens": 5, "total_tokens": prompt + 5})
        );
        for route in ["/v1/models", "/models"] {
            assert_eq!(outcome(server.get(route)).1["data"][0]["id"], model);
        }
        assert_eq!(outcome(server.get(&format!("/v1/models/{model}"))).1["max_model_len"], 256);
    }
}

#[test]
fn a_stop_string_or_an_end_token_ends_the_text_streamed_or_not() {
    let sandbox = Sandbox::new();
    let comma = sandbox.continue_story("tiny --max-tokens 3", "fog")["token_ids"][2].clone();
    sandbox.write("tiny/generation_config.json", json!({"eos_token_id": comma}).to_string());
    let server = Server::start(&sandbox, "tiny");
    for (more, wanted, reason, tokens) in [
        (json!({}), " came down", "stop", 3),
        (json!({"ignore_eos": true}), " came down, so the", "length", 5),
        (json!({"ignore_eos": true, "stop": "wn, s", "max_tokens": 99}), " came do", "stop", 4),
        (json!({"ignore_eos": true, "stop": ["e down!", "the end"]}), " came down, so the", "length", 5),
        (json!({"stop": ["x", " ca"]}), "", "stop", 1),
        (json!({"max_tokens": null, "max_completion_tokens": 1}), " came", "length", 1),
        (json!({"max_tokens": 0}), "", "length", 0),
    ] {
        let request = with(&fog(&sandbox), more);
        let whole = server.ask("completions", &request);
        let chunks = server.stream("completions", &with(&request, json!({"stream_options": {"include_usage": true}})));
        let [.., end, usage] = &chunks[..] else { panic!("{chunks:?}") };
        assert_eq!([text(&whole), &joined(&chunks)], [wanted; 2]);
        assert_eq!([&whole, end].map(|own| &own["choices"][0]["finish_reason"]), [reason; 2]);
        assert_eq!([&whole, usage].map(|own| &own["usage"]["completion_tokens"]), [tokens; 2], "{request}");
        assert_eq!(usage["choices"], json!([]));
    }
}

#[test]
fn a_character_of_several_tokens_comes_whole() {
    let sandbox = Sandbox::new();
    let (server, tokenizer) = (Server::start(&sandbox, "tiny"), sandbox.read("tiny/tokenizer.json"));
    let vocabulary = &serde_json::from_slice::<Value>(&tokenizer).unwrap()["model"]["vocab"];
    // These stand for the three bytes of 猫. Each is drawn once, in the order of the biases.
    let biases = ["ç", "Į", "«"].iter().zip([100, 66, 33]).map(|(byte, bias)| (vocabulary[byte].to_string(), bias));
    let request = json!({"prompt": "It", "max_tokens": 3, "temperature": 0, "repetition_penalty": 100});
    let chunks = server.stream("completions", &with(&request, json!({"logit_bias": Value::from_iter(biases)})));
    assert_eq!((&joined(&chunks)[..], chunks.len()), ("猫", 1));
}

#[test]
fn seeds_and_filters_decide_the_draws() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, "tiny --max-batch 1");
    let texts = |more: Value| -> Vec<Value> {
        let answer = server.ask("completions", &with(&json!({"prompt": "It was", "max_tokens": 30}), more));
        answer["choices"].as_array().unwrap().iter().map(|own| own["text"].clone()).collect()
    };
    let (three, greedy) = (texts(json!({"seed": 7, "n": 3})), texts(json!({"temperature": 0})));
    let [alone, _] =
        sandbox.succeed_with("generate tiny --temperature 1 --seed 7 --max-tokens 30 --prompt", &["It was"]);
    assert!(
        three[0] != three[1] && three[1] != three[2] && three[0] == alone.trim_end_matches('\n'),
        "{three:?} {alone}"
    );
    assert_eq!(texts(json!({"seed": 7, "n": 3, "logprobs": 1, "prompt": ["Once", "It was"]}))[3..], three);
    assert_ne!(texts(json!({})), texts(json!({})));
    for narrow in [json!({"top_k": 1}), json!({"top_p": 0})] {
        assert_eq!(texts(narrow), greedy);
    }
    for penalty in ["presence_penalty", "frequency_penalty", "repetition_penalty"] {
        let long = json!({"temperature": 0, "max_tokens": 150, "ignore_eos": true});
        assert_ne!(texts(with(&long, json!({penalty: 2}))), texts(long), "{penalty}");
    }
}

#[test]
fn an_echo_scores_the_prompt_as_its_tokens_were_scored_when_they_were_written() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, "tiny");
    let written = server.ask("completions", &with(&fog(&sandbox), json!({"logprobs": 2})));
    let prompt = format!("{}{}", fog(&sandbox)["prompt"].as_str().unwrap(), text(&written));
    let echo = server.ask("completions", &json!({"prompt": prompt, "echo": true, "logprobs": 2, "max_tokens": 0}));
    let column = |answer: &Value, name: &str| answer["choices"][0]["logprobs"][name].as_array().unwrap().clone();
    let (tokens, count) = (column(&echo, "tokens"), echo["usage"]["prompt_tokens"].as_u64().unwrap() as usize);
    assert_eq!([text(&echo), &String::from_iter(tokens.iter().flat_map(Value::as_str))], [&prompt; 2]);
    assert!(column(&echo, "token_logprobs")[0].is_null() && column(&echo, "top_logprobs")[0].is_null());
    for name in ["tokens", "text_offset"] {
        assert_eq!(column(&echo, name)[count - 5..], column(&written, name));
    }
    for (index, own) in column(&written, "token_logprobs").iter().enumerate() {
        assert!((number(own) - number(&column(&echo, "token_logprobs")[count - 5 + index])).abs() < 0.02);
        let top = &column(&written, "top_logprobs")[index];
        assert!(
            top.as_object().unwrap().len() == 2 && top[tokens[count - 5 + index].as_str().unwrap()] == *own,
            "{top}"
        );
    }
}

#[test]
fn messages_go_through_the_template() {
    let sandbox = Sandbox::new();
    sandbox.write("tiny/chat_template.jinja", TEMPLATE);
    let (server, plain) = (Server::start(&sandbox, "tiny"), fog(&sandbox));
    let middle =
        plain["prompt"].as_str().unwrap().strip_prefix("It was Tuesday.").unwrap().strip_suffix(", fog").unwrap();
    let messages = json!([
        {"role": "developer", "content": "Tuesday."},
        {"role": "user", "content": [{"type": "text", "text": middle[..20]}]},
        {"role": "assistant", "content": middle[20..40], "refusal": null, "tool_calls": []},
        {"role": "user", "content": middle[40..], "name": "Abel"},
    ]);
    let request = with(&plain, json!({"prompt": null, "messages": messages, "logprobs": true, "top_logprobs": 3}));
    let (answer, chunks) = (server.ask("chat/completions", &request), server.stream("chat/completions", &request));
    assert_eq!(answer["usage"], server.ask("completions", &plain)["usage"]);
    assert_eq!(answer["choices"][0]["message"]["content"], " came down, so the");
    assert!(joined(&chunks) == " came down, so the" && chunks[0]["choices"][0]["delta"]["role"] == "assistant");
    let first = &answer["choices"][0]["logprobs"]["content"][0];
    assert!(first["bytes"] == json!(b" came") && first["logprob"] == first["top_logprobs"][0]["logprob"], "{first}");
    assert_eq!(chunks[1]["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array().unwrap().len(), 3);
}
