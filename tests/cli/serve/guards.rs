//! Bad requests, the key, the limits, clients that leave or stall, and stopping.

use std::io::Read;

use serde_json::{Value, json};

use super::client::*;
use crate::support::*;

/// The built-in model with a context that takes it minutes to fill.
fn long_winded() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.set_config("max_position_embeddings", json!(1 << 17));
    sandbox
}

fn writing(tokens: u32) -> Value {
    json!({"prompt": "It was", "max_tokens": tokens, "ignore_eos": true})
}

#[test]
fn what_cannot_be_honoured_is_named() {
    let sandbox = Sandbox::new();
    let template = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}It was";
    sandbox.write("tiny/chat_template.jinja", template);
    let server = Server::start(&sandbox, "tiny --max-queue 4");
    let refused = |route: &str, body: Value, param: &str, word: &str| {
        let (status, answer) = outcome(server.post(route, &body));
        let error = &answer["error"];
        assert_eq!(
            (status, &error["param"], &error["type"]),
            (400, &json!(param), &json!("invalid_request_error")),
            "{body}"
        );
        assert!(error["message"].as_str().unwrap().contains(word), "{answer}");
    };
    for (param, values, word) in [
        ("prompt", json!([null, 5, ["a", 5], [-1], {}]), "token ids"),
        ("prompt", json!([[], [[]], ["a", []]]), "at least one"),
        ("prompt", json!([[767]]), "only 767"),
        ("prompt", json!([vec![5; 256], "q".repeat(300), "q".repeat(1 << 20)]), "context of 256"),
        ("prompt", json!([vec!["a"; 21]]), "at most 20"),
        ("max_tokens", json!([-1, 1.5, "1", 1e99, u64::MAX]), "whole number"),
        ("n", json!([0, 21]), "from 1 to 20"),
        ("temperature", json!([-0.1, 1e300, true]), "a number"),
        ("top_p", json!([1.1]), "to 1"),
        ("seed", json!([0.5]), "whole number"),
        ("stop", json!(["", [""], vec!["a"; 17], "a".repeat(257), 5]), "a string"),
        ("logprobs", json!([21, true]), "to 20"),
        ("logit_bias", json!([{"767": 1}, {"a": 1}, {"5": 101}, {"5": 1e300}]), "below 767"),
        ("stream", json!(["yes"]), "true or false"),
        ("best_of", json!([2]), "not supported"),
        ("suffix", json!(["a"]), "not supported"),
        ("tools", json!([[{"type": "function"}]]), "not supported"),
        ("response_format", json!([{"type": "json_object"}]), "not supported"),
        ("temprature", json!([1]), "not supported"),
    ] {
        for value in values.as_array().unwrap() {
            refused("completions", with(&json!({"prompt": "It"}), json!({param: value})), param, word);
        }
    }
    refused("completions", json!({"prompt": [5], "max_tokens": 256}), "prompt", "lower max_tokens");
    refused(
        "completions",
        json!({"prompt": [5], "max_tokens": 1, "max_completion_tokens": 2}),
        "max_tokens",
        "give one",
    );
    for (messages, param, word) in [
        (json!([]), "messages", "empty"),
        (json!("Hello"), "messages", "list"),
        (json!([{"role": "system", "content": "a"}]), "messages", "no system role"),
        (json!([{"role": "tool", "content": "a"}]), "messages[0].role", "assistant"),
        (json!([{"role": "user", "content": [{"type": "image_url"}]}]), "messages[0].content", "text"),
        (json!([{"role": "user", "content": "a", "audio": {}}]), "messages[0].audio", "not supported"),
    ] {
        refused("chat/completions", json!({"messages": messages}), param, word);
    }
    let defaults =
        json!({"best_of": 1, "suffix": null, "user": "a", "top_k": -1, "seed": -1, "tools": [], "logit_bias": {}});
    server.ask("completions", &with(&json!({"prompt": [5], "max_tokens": 255}), defaults));
    assert_eq!(outcome(server.post("completions", "\u{feff}{\r\n  \"prompt\": \"It\"\r\n}\r\n")).0, 200);

    for (request, status, code) in [
        (server.post("completions", "{\"prompt\": "), 400, "invalid_json"),
        (server.post("completions", "[".repeat(100_000)), 400, "invalid_json"),
        (server.post("completions", json!({"prompt": "a", "model": "gpt-4"})), 404, "model_not_found"),
        (server.post("completions", " ".repeat((8 << 20) + 1)), 413, "body_too_large"),
        (server.post("embeddings", "{}"), 404, "unknown_url"),
        (server.get("/v1/models/%ff"), 404, "model_not_found"),
        (server.get("/v1/completions"), 405, "unknown_method"),
    ] {
        let (found, answer) = outcome(request);
        assert_eq!((found, &answer["error"]["code"]), (status, &json!(code)));
    }
}

#[test]
fn a_model_without_a_template_or_with_an_overflow_says_so_and_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.edit_tensors("tiny", |tensors| {
        let gain = tensors.get_mut("model.norm.weight").unwrap();
        gain.store(gain.dtype, vec![3e38; 64]);
    });
    let server = Server::start(&sandbox, "tiny");
    let (status, answer) =
        outcome(server.post("chat/completions", json!({"messages": [{"role": "user", "content": ""}]})));
    assert!(status == 400 && answer.to_string().contains("use /v1/completions"), "{answer}");
    for more in [json!({}), json!({"top_p": 0.5, "logprobs": 1, "echo": true, "n": 2})] {
        let (status, answer) = outcome(server.post("completions", with(&writing(3), more)));
        assert_eq!((status, &answer["error"]["code"]), (422, &json!("overflow")));
    }
    let events = server.post("completions", with(&writing(3), json!({"stream": true}))).send().unwrap().text().unwrap();
    assert!(events.starts_with("data: {\"error\"") && !events.contains("[DONE]"), "{events}");
}

#[test]
fn only_the_key_gets_in_and_neither_it_nor_a_prompt_is_logged() {
    let sandbox = Sandbox::new();
    let server = Server::of(sandbox.command("serve tiny --port 0 --log-level trace").env("TB_API_KEY", "sesame"));
    assert!(server.url.starts_with("http://127.0.0.1:"), "{}", server.url);
    let request = || server.post("completions", json!({"prompt": "my secret"}));
    for wrong in ["", "sesame", "Bearer ", "Bearer sesam", "Bearer sesame1", "Basic  sesame"] {
        assert_eq!(outcome(request().header("Authorization", wrong)).1["error"]["code"], "invalid_api_key", "{wrong}");
    }
    let status = |request: reqwest::blocking::RequestBuilder| request.send().unwrap().status().as_u16();
    assert_eq!(
        ["/v1/models", "/models", "/metrics", "/health"].map(|route| status(server.get(route))),
        [401, 401, 401, 200]
    );
    assert_eq!([request(), server.get("/metrics")].map(|own| status(own.bearer_auth("sesame"))), [200; 2]);
    server.terminate();
    let log = server.log();
    assert!(log.contains("serving tiny") && !log.contains("sesame") && !log.contains("secret"), "{log}");
}

#[test]
fn bad_flags_are_named_and_an_open_server_warns() {
    let sandbox = Sandbox::new();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    sandbox.fail(&format!("serve tiny --port {}", taken.local_addr().unwrap().port()), 2, &["--port"]);
    for flags in ["--api-key=", "--context 257", "--max-batch 0", "--cache-tokens 1", "--prefill-chunk 9", "--json"] {
        sandbox.fail(&format!("serve tiny --port 0 {flags}"), 2, &[flags.split([' ', '=']).next().unwrap()]);
    }
    sandbox.fail("serve tiny --port 0 --context 200 --cache-tokens 100", 2, &["at most --cache-tokens"]);
    sandbox.fail("serve tiny --port 0 --cache-tokens 1073741824", 1, &["lower --context, --cache-tokens"]);
    // The warning comes before the model is looked for.
    sandbox.fail("serve ./none --port 0 --host 0.0.0.0", 1, &["set --api-key"]);
    for flags in ["--host 0.0.0.0 --api-key k", ""] {
        assert!(
            !String::from_utf8(sandbox.run(&format!("serve ./none --port 0 {flags}")).stderr).unwrap().contains("WARN")
        );
    }
}

#[test]
fn a_full_queue_refuses_and_a_client_that_leaves_frees_its_place() {
    let sandbox = long_winded();
    let server = Server::start(&sandbox, "tiny --max-batch 1 --max-queue 1");
    for streams in [true, false] {
        let endless = with(&writing(130_000), json!({"stream": streams}));
        let running = server.begin(&endless);
        server.wait_for("running_sequences", 1.0);
        assert_eq!(outcome(server.post("completions", with(&writing(1), json!({"n": 2})))).0, 429);
        let waiting = server.begin(&endless);
        server.wait_for("waiting_sequences", 1.0);
        assert_eq!(outcome(server.post("completions", writing(1))).1["error"]["code"], "queue_full");
        drop(waiting);
        server.wait_for("waiting_sequences", 0.0);
        drop(running);
        server.wait_for("cache_pages_in_use", 0.0);
        (0..20).for_each(|_| _ = server.ask("completions", &with(&writing(1), json!({"n": 2}))));
        server.wait_for("running_sequences", 0.0);
    }
    assert!(
        server.metric("written_tokens_total") < 130_000.0 && server.metric("responses_total{status=\"429\"}") == 4.0
    );
}

#[test]
fn a_reader_that_stalls_holds_up_neither_others_nor_the_end() {
    let sandbox = long_winded();
    let server = Server::start(&sandbox, "tiny --max-batch 64 --max-queue 0");
    // Over 10 MB of chunks, which is more than a socket's buffers hold.
    let stalled = server.begin(&with(&writing(256), json!({"stream": true, "n": 64, "logprobs": 20})));
    server.wait_for("written_tokens_total", 64.0 * 256.0);
    server.wait_for("running_sequences", 0.0);
    server.ask("completions", &with(&writing(1), json!({"n": 64})));
    server.terminate();
    server.log();
    drop(stalled);
}

#[test]
fn sigterm_finishes_what_runs_and_what_waits() {
    let sandbox = long_winded();
    let server = Server::start(&sandbox, "tiny --max-batch 1");
    let endless = server.begin(&writing(130_000));
    server.wait_for("running_sequences", 1.0);
    let request = with(&writing(300), json!({"stream": true, "stream_options": {"include_usage": true}}));
    let (mut waiting, mut events) = (server.post("completions", request).send().unwrap(), String::new());
    server.terminate();
    while server.get("/health").send().is_ok() {}
    drop(endless);
    waiting.read_to_string(&mut events).unwrap();
    assert_eq!(chunks(&events).pop().unwrap()["usage"]["completion_tokens"], 300);
    assert!(server.log().contains("stopping"));
}
