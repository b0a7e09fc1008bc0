//! `recover` and `--teacher`: going on from a model that is pruned or quantized already.

use serde_json::Value;

use crate::support::*;

const TEXT: &str = "--samples 16 --seq-len 64";

fn kl_of(sandbox: &Sandbox, model: &str) -> f64 {
    number(
        &sandbox.json(&format!("eval {model} --text text.jsonl --seq-len 64 --windows 40 --reference tiny"))["kl_divergence"],
    )
}

fn stage_names(report: &Value) -> Vec<&str> {
    let names = report["stages"].as_array().unwrap().iter().map(|stage| stage["name"].as_str().unwrap());
    names.map(|name| name.trim_end_matches("-quantized")).collect()
}

/// Each tensor's name, pattern and type of weights.
fn layout(sandbox: &Sandbox, model: &str) -> Vec<[Value; 4]> {
    let found = sandbox.json(&format!("inspect {model}"));
    let of_tensor =
        |tensor: &Value| ["name", "pattern", "weights", "stored_bytes"].map(|key| tensor.get(key).unwrap().clone());
    found["tensors"].as_array().unwrap().iter().map(of_tensor).collect()
}

#[test]
fn a_model_in_any_format_comes_nearer_to_its_teacher_and_keeps_its_layout() {
    let sandbox = Sandbox::new();
    for (making, model, result) in [
        (format!("--method wanda --exclude {QUERY}"), "hf", "hf-recovered"),
        ("--method wanda --sparsity 3:8 --format packed".into(), "packed", "packed-recovered"),
        ("--method wanda --weights int4".into(), "both", "both-recovered"),
        ("quantize --method rtn --weights int3".into(), "small.gguf", "small-recovered.gguf"),
    ] {
        sandbox.succeed(&format!("{making} --model tiny {TEXT} --output {model}"));
        let report = sandbox
            .json(&format!("recover --model {model} --teacher tiny --samples 128 --seq-len 64 --distill-tokens 8000"));
        assert_eq!((stage_names(&report), &report["output"]), (vec!["start", "tune", "distil"], &result.into()));
        assert!(report["teacher"] == "tiny" && report["own_text"] == true);
        sandbox.succeed(&format!("verify {result}"));
        assert_eq!(layout(&sandbox, result), layout(&sandbox, model));
        let [before, after] = [model, result].map(|name| kl_of(&sandbox, name));
        assert!(after < 0.9 * before, "{making}: from {before} to {after}");
    }
    assert!(
        sandbox.tensors("hf-recovered/model.safetensors")[QUERY] == sandbox.tensors("tiny/model.safetensors")[QUERY]
    );
}

#[test]
fn the_result_has_the_models_format_and_name_and_says_that_its_channels_are_reordered() {
    let sandbox = Sandbox::new();
    for (making, format) in [("quantize --method rtn", "packed"), ("--effort fast", "tb")] {
        let made = sandbox.json(&format!("{making} --model tiny {TEXT} --format {format} --output {format}"));
        let plan = sandbox.json(&format!("recover --model {format} --teacher tiny --dry-run"));
        assert_eq!([&plan["format"], &plan["output"]], [format, &format!("{format}-recovered")]);
        assert!(
            plan["reorders_channels"] == made["reorders_channels"] && made["reorders_channels"] == (format == "tb")
        );
    }
}

#[test]
fn a_tuned_model_only_distils_and_does_so_repeatably_on_files_of_any_length() {
    let sandbox = Sandbox::new();
    sandbox.succeed(&format!("--model tiny --method magnitude --effort balanced {TEXT} --epochs 1"));
    let job = format!("recover --model tiny-2of4 --teacher tiny {TEXT} --distill-tokens 12000");
    let report = sandbox.json(&format!("{job} --calibration text.jsonl --output out"));
    assert_eq!((stage_names(&report), &report["applied_effort"]), (vec!["start", "distil"], &"max".into()));
    assert!(!String::from_utf8(sandbox.read("out/README.md")).unwrap().contains("Dropped"));
    assert!(report["own_text"] == false && report["seconds"].get("sample").is_none());
    assert!(!report["fallbacks"].to_string().contains("by heart"));
    let (first, command) = (sandbox.read("out/model.safetensors"), report["command"].as_str().unwrap());
    sandbox.succeed(&format!("{} --force", command.strip_prefix("tb-prune ").unwrap()));
    assert!(sandbox.read("out/model.safetensors") == first);

    let rows = String::from_utf8(sandbox.read("text.jsonl")).unwrap();
    sandbox.write("short.jsonl", Vec::from_iter(rows.lines().take(4)).join("\n"));
    let [_, log] = sandbox.succeed(&format!("{job} --calibration short.jsonl"));
    assert!(log.contains("by heart"), "{log}");
}

#[test]
fn a_second_job_names_its_missing_teacher_and_with_one_reports_the_whole_loss() {
    let sandbox = Sandbox::new();
    let first = sandbox.json(&format!("--model tiny --calibration text.jsonl {TEXT} --method wanda"));
    assert!(!first["fallbacks"].to_string().contains("teacher"));
    for job in ["--effort fast", "quantize --weights int8"] {
        let job = format!("{job} --model tiny-2of4 --calibration text.jsonl {TEXT} --output out --force");
        let [alone, taught] = ["", "--teacher tiny"].map(|flag| sandbox.json(&format!("{job} {flag}")));
        assert!(alone["fallbacks"].to_string().contains("add --teacher tiny,") && number(&alone["kl"]) < 0.01);
        assert!(!taught["fallbacks"].to_string().contains("teacher"));
        assert_eq!(taught["dense_perplexity"], first["dense_perplexity"]);
        assert!((number(&taught["kl"]) / number(&first["kl"]) - 1.0).abs() < 0.05, "{job}");
    }
}

#[test]
fn what_cannot_be_recovered_is_refused_with_the_reason() {
    let sandbox = Sandbox::new();
    sandbox.succeed("quantize --model tiny --method rtn");
    let job = "recover --model tiny-int4 --teacher tiny";
    for (command, status, words) in [
        ("recover --model tiny-int4".to_owned(), 2, "needs --teacher"),
        ("recover --teacher tiny".into(), 2, "needs --model"),
        ("recover --model tiny-int4 --teacher=".into(), 2, "--teacher is empty"),
        ("recover --model tiny --teacher tiny-int4".into(), 1, "no layer of the model is N:M or quantized"),
        ("recover --model tiny-int4 --teacher tiny-int4".into(), 1, "is the model itself"),
        (format!("{job} --weights int3"), 2, "keeps the type"),
        (format!("{job} --exclude {QUERY}"), 2, "keeps the model's layers"),
        (format!("{job} --effort fast"), 2, "always distils"),
        (format!("{job} --optimizer sgd"), 2, "only --optimizer adam"),
        (format!("{job} --output tiny --force"), 1, "would replace tiny/model.safetensors"),
    ] {
        sandbox.fail(&command, status, &[words]);
    }
    sandbox.edit_tensors("tiny", |tensors| tensors.retain(|name, _| !name.contains("layers.3.")));
    sandbox.set_config("num_hidden_layers", 3.into());
    sandbox.fail(job, 1, &["--teacher tiny has other tensors", "tiny-int4 was made from"]);
}
