//! `eval`, `verify`, `inspect` and `doctor`.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn eval_agrees_with_transformers() {
    let scores = std::fs::read(format!("{ROOT}/tests/fixtures/transformers-scores.json")).unwrap();
    for case in serde_json::from_slice::<Vec<Value>>(&scores).unwrap() {
        let sandbox = Sandbox::new();
        case["config"].as_object().unwrap().iter().for_each(|(key, value)| sandbox.set_config(key, value.clone()));
        let score = sandbox.json("-q eval tiny --text text.jsonl --windows 24");
        assert_eq!([&score["windows"], &score["tokens"]], [24, 24 * 256]);
        assert!((number(&score["perplexity"]) / number(&case["perplexity"]) - 1.0).abs() < 0.005, "{score} {case}");
    }
}

#[test]
fn text_as_windows_editors_save_it_scores_the_same() {
    let sandbox = Sandbox::new();
    let rows = ["Once upon a time\nthere was a cat.", "The end."];
    sandbox.write("clean.txt", rows.join("\n\n"));
    sandbox.write("saved.txt", format!("\u{feff}{}", rows.join("\n\n").replace('\n', "\r\n")));
    sandbox
        .write("saved.JSONL", format!("\u{feff}{}\r\n\r\n{}\r\n", json!({"text": rows[0]}), json!({"text": rows[1]})));
    let scores =
        ["clean.txt", "saved.txt", "saved.JSONL"].map(|file| sandbox.json(&format!("eval tiny --text {file}")));
    assert!(scores[0]["windows"] == 1 && scores[1] == scores[0] && scores[2] == scores[0], "{scores:?}");
}

#[test]
fn verify_says_where_a_model_is_wrong() {
    let sandbox = Sandbox::new();
    sandbox.fail("verify tiny", 1, &["is not 2:4", "28 of 38"]);
    sandbox.succeed("--model tiny --method magnitude --sparsity 4:8");
    assert_eq!(sandbox.json("verify tiny-4of8")["sparsity"], "4:8");
    sandbox.fail("verify tiny-4of8 --sparsity 2:4", 1, &["is not 2:4"]);
    sandbox.edit_tensors("tiny-4of8", |tensors| tensors.get_mut(QUERY).unwrap().bytes[656..672].fill(0x3f));
    sandbox.fail("verify tiny-4of8", 1, &[QUERY, "row 5, column 8", "1 of 38"]);
    sandbox.edit_tensors("tiny-4of8", |tensors| drop(tensors.remove("model.norm.weight")));
    sandbox.fail("verify tiny-4of8", 1, &["no tensor model.norm.weight"]);
}

#[test]
fn inspect_finds_patterns_and_packed_sizes() {
    let sandbox = Sandbox::new();
    for (sparsity, packed) in [("2:4", 4608), ("4:8", 4864), ("1:4", 2304)] {
        sandbox.succeed(&format!("--model tiny --method magnitude --sparsity {sparsity} --output out --force"));
        let model = sandbox.json("inspect out");
        let tensor =
            |name: &str| model["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == name).unwrap();
        assert_eq!([&tensor(QUERY)["pattern"], &tensor(QUERY)["packed_bytes"]], [&json!(sparsity), &json!(packed)]);
        assert!(tensor("model.embed_tokens.weight")["pattern"].is_null());
    }
}

#[test]
fn names_in_a_file_cannot_drive_the_terminal() {
    let sandbox = Sandbox::new();
    sandbox.edit_tensors("tiny", |tensors| drop(tensors.insert("a\u{1b}[2J".into(), tensors[QUERY].clone())));
    let [stdout, _] = sandbox.succeed("inspect tiny");
    assert!(stdout.contains("a\\u{1b}[2J") && !stdout.contains('\u{1b}'));
}

#[test]
fn doctor_tests_the_cpu_at_least() {
    let machine = Sandbox::new().json("doctor");
    assert!(machine["devices"][0]["device"] == "cpu" && number(&machine["devices"][0]["cases_passed"]) > 100.0);
}

#[test]
fn a_report_of_version_1_opens_whole() {
    let folder = format!("{ROOT}/tests/fixtures/report-v1");
    let stored: Value = serde_json::from_slice(&std::fs::read(format!("{folder}/report.json")).unwrap()).unwrap();
    let opened = serde_json::to_value(tb_prune_host::Report::load(folder.as_ref()).unwrap()).unwrap();
    for (key, value) in stored.as_object().unwrap() {
        assert_eq!(&opened[key], value, "{key}");
    }
}
