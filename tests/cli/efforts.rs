//! Own text, tuning, distillation and their guards.

use serde_json::{Value, json};

use crate::support::*;

const OWN: &str = "--model tiny --samples 8 --seq-len 64";

fn saved_text(sandbox: &Sandbox, file: &str) -> Vec<String> {
    let rows = String::from_utf8(sandbox.read(file)).unwrap();
    rows.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn more_effort_gives_a_better_model_on_text_that_it_never_saw() {
    let sandbox = Sandbox::new();
    let [max, balanced, fast] = ["max --distill-tokens 100000", "balanced", "fast"].map(|effort| {
        let report = sandbox.json(&format!("--model tiny --samples 64 --seq-len 128 --effort {effort} --force"));
        assert!(
            report["own_text"] == true
                && report["stages"].as_array().unwrap().iter().all(|stage| stage["kept"] == true)
        );
        sandbox.succeed("verify tiny-2of4");
        sandbox.json("eval tiny-2of4 --text text.jsonl --seq-len 128 --windows 200 --reference tiny")
    });
    // The stories have many words that are equally likely, so the agreement on the likeliest one is mostly chance.
    for (key, share) in [("perplexity", 1.0), ("kl_divergence", 0.6)] {
        let [max, balanced, fast] = [&max, &balanced, &fast].map(|score| number(&score[key]));
        assert!(max < balanced && balanced < share * fast, "{key}: {max} {balanced} {fast}");
    }
}

#[test]
fn a_model_agrees_with_itself() {
    let score = Sandbox::new().json("eval tiny --text text.jsonl --windows 2 --reference tiny");
    assert_eq!([&score["kl_divergence"], &score["top1_agreement"]], [0.0, 1.0]);
}

#[test]
fn the_same_seed_and_tokens_give_the_same_bytes() {
    let sandbox = Sandbox::new();
    let [first, again, other] = [(1, "1"), (1, "3"), (2, "2")].map(|(seed, threads)| {
        let mut command = sandbox.command(&format!("{OWN} --effort max --distill-tokens 4000 --seed {seed} --force"));
        assert!(command.env("RAYON_NUM_THREADS", threads).output().unwrap().status.success());
        sandbox.read("tiny-2of4/model.safetensors")
    });
    assert!(first == again && first != other);
}

#[test]
fn tuning_works_at_other_patterns_with_sgd_and_leaves_excluded_layers_alone() {
    let sandbox = Sandbox::new();
    for flags in ["--sparsity 3:8", "--optimizer sgd", "--sparsity 1:4 --epochs 2"] {
        let report = sandbox.json(&format!(
            "--model tiny --calibration text.jsonl --samples 32 --seq-len 128 --effort balanced {flags} --exclude {QUERY} --output out --force"
        ));
        let [fast, tuned] = [0, 1].map(|stage| number(&report["stages"][stage]["perplexity"]));
        assert!(tuned < fast && report["pruned_perplexity"] == tuned, "{flags}: {fast} {tuned}");
        sandbox.succeed("verify out");
        assert!(sandbox.tensors("out/model.safetensors")[QUERY] == sandbox.tensors("tiny/model.safetensors")[QUERY]);
    }
}

#[test]
fn a_time_budget_ends_distillation() {
    let report = Sandbox::new().json(&format!("{OWN} --effort max --minutes 0.01"));
    assert!(number(&report["distilled_tokens"]) > 0.0);
}

#[test]
fn own_text_is_saved_and_opens_as_the_model_allows() {
    let sandbox = Sandbox::new();
    let job = format!("{OWN} --effort fast --force --save-calibration own.jsonl");
    sandbox.succeed(&job);
    let plain = saved_text(&sandbox, "own.jsonl");
    assert!(plain.len() > 8 && plain.concat().contains(" the "), "{plain:?}");
    sandbox.succeed("--model tiny --calibration own.jsonl --effort fast --force");

    let template = "{% for turn in messages %}Said the {{ turn.role }} so: {{ turn.content }}{% endfor %}";
    sandbox.write("tiny/chat_template.jinja", template);
    sandbox.succeed(&job);
    let chats = saved_text(&sandbox, "own.jsonl").iter().filter(|text| text.contains("Said the user so:")).count();
    assert!((2..plain.len()).contains(&chats), "{chats}");

    sandbox.write("tiny/chat_template.jinja", "{% broken");
    for key in ["bos_token_id", "eos_token_id"] {
        sandbox.set_config(key, json!(null));
    }
    assert_eq!(sandbox.json(&job)["fallbacks"][0]["subject"], "chat template");
    sandbox.fail(&format!("{OWN} --output out --save-calibration own.jsonl"), 1, &["own.jsonl exists"]);
}

#[test]
fn a_model_that_pads_after_its_end_token_still_writes_text() {
    let sandbox = Sandbox::new();
    // The table is tied, so a long row makes its token the likeliest after itself.
    sandbox.edit_tensors("tiny", |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        let mut values = table.values();
        values[..64].iter_mut().for_each(|value| *value *= 100.0);
        table.store(table.dtype, values);
    });
    let report = sandbox.json(&format!("{OWN} --effort fast --save-calibration own.jsonl"));
    let (text, end) = (saved_text(&sandbox, "own.jsonl"), "<|end|>");
    assert!(text.concat().contains(end) && text.iter().all(|window| !window.contains(&end.repeat(4))), "{text:?}");
    assert!(report["fallbacks"].as_array().unwrap().iter().all(|own| own["subject"] != "own text"));
}

#[test]
fn a_model_too_large_to_write_is_told_of_calibration_files() {
    Sandbox::new().fail("--model tiny --max-memory 1MB --dry-run", 1, &["own text", "--calibration"]);
}

#[test]
fn a_stage_that_harms_is_dropped_and_leaves_no_trace() {
    let sandbox = Sandbox::new();
    // The windows to calibrate on repeat one word, and the held-out ones are stories.
    let stories = sandbox.read("text.jsonl");
    sandbox
        .write("text.jsonl", [format!("{}\n", json!({ "text": " the".repeat(512) })).into_bytes(), stories].concat());
    let job = format!("{QUICK} --method magnitude --sparsity 3:4");
    sandbox.succeed(&format!("{job} --output fast"));
    let report = sandbox.json(&format!("{job} --effort balanced --epochs 40 --output tuned"));
    assert!(
        report["stages"][1]["kept"] == false && report["fallbacks"].to_string().contains("dropped"),
        "{}",
        report["stages"]
    );
    assert!(sandbox.read("fast/model.safetensors") == sandbox.read("tuned/model.safetensors"));
    assert_eq!([&report["effort"], &report["applied_effort"]], ["balanced", "fast"]);
    for file in ["README.md", "report.html"] {
        let text = String::from_utf8(sandbox.read(&format!("tuned/{file}"))).unwrap();
        assert!(
            text.contains("effort fast") && text.contains("block tuning (effort balanced was asked for)"),
            "{file}"
        );
    }
}

#[test]
fn a_collapse_is_loud_even_when_asked_to_be_quiet() {
    let [stdout, stderr] = Sandbox::new().succeed(&format!("{QUICK} -q --method magnitude --sparsity 1:32"));
    assert!(stdout.contains("COLLAPSE") && stderr.contains("ERROR COLLAPSE"), "{stdout}{stderr}");
}

#[test]
fn a_model_that_does_not_fit_writes_the_same_text_a_block_at_a_time() {
    let sandbox = Sandbox::new();
    // With this many blocks, the whole model is larger than all else that the job holds.
    sandbox.set_config("num_hidden_layers", json!(64));
    sandbox.edit_tensors("tiny", |tensors| {
        let last = Vec::from_iter(tensors.clone().into_iter().filter(|(name, _)| name.contains(".3.")));
        for (index, (name, tensor)) in (4..64).flat_map(|index| last.iter().map(move |own| (index, own))) {
            tensors.insert(name.replace(".3.", &format!(".{index}.")), tensor.clone());
        }
    });
    let job = "--model tiny --samples 2 --seq-len 8 --method wanda --device cpu";
    let most = number(&sandbox.json(&format!("{job} --output all --save-calibration all.jsonl"))["peak_device_bytes"]);
    let less = format!("{job} --output less --save-calibration less.jsonl --max-memory {}", most - 5e6);
    assert!(sandbox.succeed(&less)[1].contains("a block at a time"));
    assert!(sandbox.read("all.jsonl") == sandbox.read("less.jsonl"));
    assert!(sandbox.read("all/model.safetensors") == sandbox.read("less/model.safetensors"));
}

#[test]
fn a_repeated_warning_is_logged_once_and_counted() {
    let [report, log] = Sandbox::new().succeed("--model tiny --calibration text.jsonl --samples 1 --seq-len 32 --json");
    let count = report.matches("it saw only").count();
    assert!(count >= 16 && log.matches("it saw only").count() == 2, "{log}");
    assert!(log.contains(&format!("{count} warnings")), "{log}");
}

#[test]
fn a_token_table_larger_than_all_other_buffers_overwrites_nothing_that_a_stage_needs() {
    let sandbox = Sandbox::new();
    let errors = || {
        let report = sandbox.json(&format!("quantize {QUICK} --epochs 1 --output out --force"));
        let of_layers = report["layers"].as_array().unwrap().iter().map(|layer| number(&layer["relative_error"]));
        Vec::from_iter(of_layers.chain([number(&report["curves"][0]["points"][0][1])]))
    };
    let usual = errors();
    sandbox.set_config("vocab_size", 40_000.into());
    sandbox.edit_tensors("tiny", |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        table.store(table.dtype, table.values().into_iter().cycle().take(40_000 * 64).collect());
        table.shape[0] = 40_000;
    });
    assert_eq!(errors(), usual);
}
