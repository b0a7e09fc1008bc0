//! `generate` and `bench`.

use serde_json::json;

use crate::support::*;

#[test]
fn every_format_and_both_kinds_of_product_write_the_same() {
    let sandbox = Sandbox::new();
    sandbox.set_config("eos_token_id", json!(null));
    sandbox.succeed(&format!("{QUICK} --output plain"));
    sandbox.succeed("convert plain packed --format packed");
    sandbox.succeed("convert plain tb");
    let write = |model: &str| sandbox.continue_story(&format!("{model} --max-tokens 5"), "fog");
    let dense = write("plain --dense");
    assert_eq!(dense["text"], " came down, so the");
    assert!(dense["sparse_layers"] == 0 && number(&dense["tokens_per_second"]) > 0.0);
    for sparse in ["plain", "packed", "tb/model.tbm"].map(write) {
        assert!(
            number(&sparse["sparse_layers"]) >= 24.0 && sparse["token_ids"] == dense["token_ids"],
            "{sparse} {dense}"
        );
    }
    let command = "generate packed --prompt It --max-tokens 12";
    let [streamed, log] = sandbox.succeed(command);
    assert_eq!(streamed, format!("{}\n", sandbox.json(command)["text"].as_str().unwrap()));
    assert!(log.contains("12 tokens"), "{log}");
}

#[test]
fn the_seed_decides_the_draws_and_a_narrow_nucleus_is_greedy() {
    let sandbox = Sandbox::new();
    let write =
        |flags: &str| sandbox.json(&format!("generate tiny --prompt Once --max-tokens 30 {flags}"))["text"].clone();
    assert_eq!(write("--temperature 1 --seed 1"), write("--temperature 1 --seed 1"));
    assert_ne!(write("--temperature 1 --seed 1"), write("--temperature 1 --seed 2"));
    assert_eq!(write("--temperature 1 --top-p 0.0001"), write(""));
}

#[test]
fn it_stops_at_an_end_token_and_at_the_context() {
    let sandbox = Sandbox::new();
    sandbox.set_config("eos_token_id", json!(null));
    let all = sandbox.json("generate tiny --prompt Once --max-tokens 9999");
    let ids = all["token_ids"].as_array().unwrap();
    assert_eq!((ids.len() as f64 + number(&all["prompt_tokens"]), &all["ended"]), (256.0, &json!(false)));
    sandbox.write("tiny/generation_config.json", json!({"eos_token_id": [ids[5]]}).to_string());
    let cut = sandbox.json("generate tiny --prompt Once");
    assert!(
        cut["ended"] == true && cut["token_ids"] == json!(ids[..=ids.iter().position(|id| *id == ids[5]).unwrap()])
    );
}

#[test]
fn chat_goes_through_the_template() {
    let sandbox = Sandbox::new();
    sandbox.fail("generate tiny --chat --prompt x", 1, &["template"]);
    sandbox.write("tiny/chat_template.jinja", "On{{ messages[0].content }}{% if add_generation_prompt %}e{% endif %}");
    let [chat, plain] = ["--chat --prompt c", "--prompt Once"]
        .map(|flags| sandbox.json(&format!("generate tiny --max-tokens 8 {flags}")));
    assert_eq!(chat["token_ids"], plain["token_ids"]);
}

#[test]
fn a_conversation_keeps_its_system_message_and_drops_its_oldest_turns() {
    let sandbox = Sandbox::new();
    sandbox.set_config("eos_token_id", json!(null));
    sandbox.write("tiny/chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}");
    let talk = |lines: &str| {
        sandbox.write("lines.txt", lines);
        let mut command = sandbox.command("generate tiny --max-tokens 5 --system It");
        let output = command.stdin(std::fs::File::open(sandbox.path("lines.txt")).unwrap()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    };
    let first = " was Tuesday. Edith the potter had a black owl and five bowls. Abel the chandler had a green hen and nine \
                 candles. The next day, Thursday, fog";
    let [one_turn, _] = sandbox.succeed_with("generate tiny --max-tokens 5 --system It --prompt", &[first]);
    let whole = format!("It{first}{} chandler", one_turn.trim_end());
    let [next, _] = sandbox.succeed_with("generate tiny --max-tokens 5 --prompt", &[&whole]);
    assert_eq!(one_turn, " came down, so the\n");
    for lines in [format!("{first}\n chandler\n"), format!("\u{feff}{first}\r\n\r\n chandler")] {
        assert_eq!(talk(&lines)[0], format!("{one_turn}{next}"));
    }
    let [answers, log] = talk(&format!("{}\n{}", "q".repeat(300), format!("{first}\n").repeat(9)));
    assert!(answers.lines().filter(|line| !line.is_empty()).count() == 9, "{answers}");
    assert!(log.contains("shorten it") && log.contains("oldest turn"), "{log}");
    sandbox.fail("generate tiny --chat --json", 2, &["--prompt"]);
    sandbox.fail("generate tiny", 2, &["--prompt"]);
}

#[test]
fn bad_settings_are_named() {
    let (sandbox, long) = (Sandbox::new(), format!("--prompt {}", "q".repeat(300)));
    for (flags, word) in [
        ("--prompt a --max-tokens 0", "--max-tokens"),
        ("--prompt a --temperature=-1", "--temperature"),
        ("--prompt a --top-p 0", "--top-p"),
        (&long, "shorten"),
    ] {
        sandbox.fail(&format!("generate tiny {flags}"), 2, &[word]);
    }
    sandbox.fail("bench tiny --batch 0", 2, &["--batch"]);
    sandbox.fail("bench tiny --prefill 999", 2, &["--prefill"]);
    sandbox.fail("bench tiny --context 256", 2, &["--context"]);
}

#[test]
fn bench_times_both_sides_and_says_when_a_model_is_dense() {
    let [json, log] = Sandbox::new().succeed("bench tiny --batch 1,9 --prefill 40 --json");
    let found: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(log.contains("not all layers are 2:4"), "{log}");
    // 64 does not divide the inputs of `down_proj`. Each other weight of the 4 blocks sheds 7 of its 16 bits.
    assert_eq!(number(&found["dense_bytes"]) - number(&found["sparse_bytes"]), 4.0 * 32_768.0 * 7.0 / 8.0);
    for rates in [&found["prefill"], &found["decoding"][0], &found["decoding"][1]] {
        assert_eq!(number(&rates["speed_up"]), number(&rates["sparse"]) / number(&rates["dense"]));
    }
    assert_eq!(found["decoding"][1]["batch"], 9);
}

#[test]
fn bench_gives_each_format_its_bytes_and_its_share_of_a_copy() {
    let sandbox = Sandbox::new();
    let found = sandbox.json("bench tiny --batch 1,3 --prefill 8");
    let formats = found["formats"].as_array().unwrap();
    assert!(formats.iter().map(|own| &own["format"]).eq(["dense", "2:4", "int8", "fp8", "int4", "iq4"]), "{found}");
    assert_eq!(formats[1]["decoding"][1]["tokens_per_second"], found["decoding"][1]["sparse"]);
    // With a scale for each 64 weights, int4 sheds 11.75 bits of each weight outside `down_proj`.
    assert_eq!(number(&found["dense_bytes"]) - number(&formats[4]["weight_bytes"]), 4.0 * 32_768.0 * 11.75 / 8.0);
    for own in formats {
        let steps_per_second = number(&own["decoding"][1]["tokens_per_second"]) / 3.0;
        let share = steps_per_second * number(&own["weight_bytes"]) / number(&found["copy_bytes_per_second"]);
        assert_eq!(number(&own["decoding"][1]["share_of_copy"]), share);
    }
    let [table, _] = sandbox.succeed("bench tiny --weights int3 --batch 2 --prefill 8");
    let rows: Vec<_> = table.lines().skip(2).filter_map(|line| line.split(' ').next()).collect();
    assert!(rows == ["dense", "2:4", "int3", "Tokens"] && table.contains("batch 2"), "{table}");
}

#[test]
fn a_quantized_lm_head_stays_so_whether_or_not_it_is_the_token_table() {
    for is_tied in [true, false] {
        let sandbox = Sandbox::new();
        sandbox.set_config("eos_token_id", json!(null));
        if !is_tied {
            sandbox.set_config("tie_word_embeddings", json!(false));
            sandbox.edit_tensors("tiny", |tensors| {
                // Its rows are moved by one, so that a mix-up with the table shows.
                let mut head = tensors["model.embed_tokens.weight"].clone();
                head.bytes.rotate_left(2 * 64);
                tensors.insert("lm_head.weight".into(), head);
            });
        }
        let [kept, small] = ["keep", "int8"].map(|embeddings| {
            let flags = format!("--embeddings {embeddings} --format packed --output {embeddings}");
            sandbox.succeed(&format!("quantize --model tiny --method rtn {flags}"));
            sandbox.json(&format!("bench {embeddings} --weights int4 --batch 1 --prefill 8"))["formats"][3].clone()
        });
        assert_eq!(small["format"], "stored");
        assert_eq!(number(&kept["weight_bytes"]) - number(&small["weight_bytes"]), 767.0 * 64.0 * 7.5 / 8.0);
        let next = |model: &str| sandbox.continue_story(&format!("{model} --max-tokens 1"), "fog")["token_ids"].clone();
        assert!(next("int8") == next("tiny") && next("int8 --dense") == next("tiny"), "tied: {is_tied}");
    }
}

#[test]
fn a_report_has_curves_and_what_generate_writes() {
    let sandbox = Sandbox::new();
    let report = sandbox.json(&format!("{QUICK} --effort max --epochs 2 --distill-tokens 1024 --output out"));
    let (curves, first) = (report["curves"].as_array().unwrap(), &report["completions"][0]);
    assert_eq!(
        (curves.len(), &curves[4]["name"], &curves[0]["points"][2][0]),
        (5, &json!("distillation"), &json!(2.0))
    );
    for (model, key) in [("tiny", "dense"), ("out", "pruned")] {
        let command = format!("generate {model} --dense --max-tokens 24 --prompt");
        let [written, _] = sandbox.succeed_with(&command, &[first["prompt"].as_str().unwrap()]);
        assert_eq!(written, format!("{}\n", first[key].as_str().unwrap()));
    }
}

#[test]
fn quantized_weights_stay_so_and_write_what_their_expanded_copy_does() {
    let sandbox = Sandbox::new();
    sandbox.set_config("eos_token_id", json!(null));
    // The second prompt is too many tokens to expand fp8 in registers.
    let places = [("fog", " came down, so the"), ("took clay", " to the kiln, where")];
    for flags in ["quantize --weights int3", "quantize --weights iq4", "quantize --weights fp8", "--weights int8"] {
        sandbox.succeed(&format!("{flags} {QUICK} --format packed --output small --force"));
        for (words, rest) in places {
            let write = |flag: &str| sandbox.continue_story(&format!("small --max-tokens 5{flag}"), words);
            let (quantized, expanded) = (write(""), write(" --dense"));
            assert!(number(&quantized["quantized_layers"]) >= 24.0 && expanded["quantized_layers"] == 0, "{flags}");
            assert_eq!([&quantized["text"], &expanded["text"]], [rest; 2], "{flags}");
        }
    }
}
