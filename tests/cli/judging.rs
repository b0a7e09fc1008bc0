//! Tasks, the held-out text, verdicts, gates and `compare`.

use serde_json::{Value, json};

use crate::support::{QUICK, Sandbox, number};

/// With `next.jsonl`, which asks for a story's next words among later ones, and `word.jsonl`, which asks for one.
fn with_tasks() -> Sandbox {
    let (sandbox, mut next, mut word) = (Sandbox::new(), String::new(), String::new());
    let rows = sandbox.read("text.jsonl");
    for (number, row) in serde_json::Deserializer::from_slice(&rows).into_iter::<Value>().take(40).enumerate() {
        let row = row.unwrap();
        let (words, cut) = (Vec::from_iter(row["text"].as_str().unwrap().split(' ')), 5 + number % 17);
        let mut choices = [0, 4, 8].map(|skip| words[cut + skip..][..3].join(" "));
        choices.swap(0, number % 3);
        next += &format!("{}\n", json!({ "context": words[..cut].join(" "), "choices": choices, "gold": number % 3 }));
        word += &format!("{}\n", json!({ "context": words[..cut].join(" "), "target": format!(" {}", words[cut]) }));
    }
    sandbox.write("next.jsonl", next);
    sandbox.write("word.jsonl", word);
    sandbox
}

fn text(sandbox: &Sandbox, name: &str) -> String {
    String::from_utf8(sandbox.read(name)).unwrap()
}

#[test]
fn a_job_eval_and_compare_give_the_same_scores() {
    let (sandbox, tasks) = (with_tasks(), "--tasks next.jsonl word.jsonl");
    let dense = sandbox.json(&format!("eval tiny {tasks}"));
    assert!(number(&dense["tasks"]["next"]) > 0.9 && number(&dense["tasks"]["word"]) > 0.5, "{dense}");
    assert!(dense["perplexity"].is_null() && dense["verdict"].is_null());

    let job = sandbox.json(&format!("--model tiny --method magnitude --sparsity 1:4 --output out {tasks}"));
    let scored = sandbox.json(&format!("eval out --reference tiny {tasks}"));
    assert_eq!([&job["kl"], &job["kl_p99"]], [&scored["kl_divergence"], &scored["kl_p99"]]);
    assert_eq!([&job["task_scores"], &job["verdict"]], [&scored["task_scores"], &scored["verdict"]]);
    let word = &job["task_scores"][1];
    let lost = number(&word["reference_accuracy"]) - number(&word["accuracy"]);
    assert!(lost > 0.0 && number(&word["flipped"]) >= lost - 1e-9 && number(&job["kl_p99"]) > number(&job["kl"]));
    assert!(
        text(&sandbox, "out/README.md").contains("| word |") && text(&sandbox, "out/report.html").contains(">word<")
    );

    let models = &sandbox.json(&format!("compare tiny out {tasks}"))["models"];
    assert_eq!([&models[0]["tasks"], &models[0]["perplexity"]], [&dense["tasks"], &job["dense_perplexity"]]);
    assert!(scored.as_object().unwrap().iter().all(|(key, value)| models[1][key] == *value), "{models}");
    assert_eq!([&models[1]["name"], &models[1]["bytes"]], [&json!("out"), &job["sizes"]["output_bytes"]]);
}

#[test]
fn the_held_out_text_does_not_move_with_the_samples_or_the_method() {
    let sandbox = Sandbox::new();
    sandbox.write("short.jsonl", Vec::from_iter(text(&sandbox, "text.jsonl").lines().take(6)).join("\n"));
    for source in ["", "--calibration text.jsonl", "--calibration short.jsonl"] {
        let dense = |flags| {
            sandbox.json(&format!("--model tiny --seq-len 64 --output out --force {source} {flags}"))["dense_perplexity"].clone()
        };
        let all = ["--samples 3", "", "--samples 40", "--method magnitude"].map(dense);
        assert!(all.iter().all(|own| number(own) == number(&all[0])), "{source}: {all:?}");
        assert_eq!(dense("--seed 1") == all[0], !source.is_empty());
    }
}

#[test]
fn a_collapse_and_a_lossless_result_are_called_that_everywhere() {
    let sandbox = Sandbox::new();
    for (flags, grade, words) in [
        ("--method magnitude --sparsity 1:16", "collapsed", "This model has collapsed"),
        ("quantize --weights int8", "lossless", "As good as lossless"),
    ] {
        let [said, _] = sandbox.succeed(&format!("{flags} --model tiny --output out --force"));
        let [[scored, _], [table, _]] =
            ["eval out --reference tiny", "compare tiny out --output page.html"].map(|line| sandbox.succeed(line));
        let files =
            ["out/report.json", "out/report.html", "out/README.md", "page.html"].map(|name| text(&sandbox, name));
        assert!(
            [&said, &scored, &table].into_iter().chain(&files).all(|own| own.contains(words)),
            "{said}{scored}{table}"
        );
        let verdict = &serde_json::from_str::<Value>(&files[0]).unwrap()["verdict"];
        assert_eq!(verdict["grade"], grade);
        if grade == "collapsed" {
            assert_eq!(verdict["command"], "tb-prune quantize --model tiny");
        }
    }
}

#[test]
fn a_missed_gate_exits_with_3_and_keeps_the_result() {
    let sandbox = Sandbox::new();
    let missed = sandbox.run(&format!("{QUICK} --output out --max-kl 0.0001 --json -q"));
    let report: Value = serde_json::from_slice(&missed.stdout).unwrap();
    assert_eq!((missed.status.code(), &report["gate"]), (Some(3), &json!({ "max_kl": 0.0001, "passed": false })));
    assert!(String::from_utf8(missed.stderr).unwrap().contains("the result is kept in out"));
    sandbox.succeed("verify out");
    // A finished result is judged by the gate that is given now.
    sandbox.fail(&format!("{QUICK} --output out --resume --max-kl 0.001"), 3, &["--max-kl 0.001 is not met"]);
    sandbox.succeed(&format!("{QUICK} --output out --resume --max-kl 5"));
    sandbox.succeed(&format!("{QUICK} --output out --resume"));
    sandbox.fail("eval out --reference tiny --text text.jsonl --windows 2 --max-kl 0.001", 3, &["is not met"]);
    sandbox.succeed("eval out --reference tiny --max-kl 5");
    sandbox.fail("eval out --text text.jsonl --max-kl 5", 2, &["--reference"]);
    sandbox.fail(&format!("{QUICK} --max-kl nan"), 2, &["--max-kl must be"]);
    sandbox.fail("--model tiny/model.safetensors --mock-size 64 --max-kl 1", 2, &["mock"]);
}

#[test]
fn tasks_as_people_save_them_score_alike_and_faults_name_their_line() {
    let sandbox = with_tasks();
    let (rows, wanted) =
        (text(&sandbox, "next.jsonl"), sandbox.json("eval tiny --tasks next.jsonl")["tasks"]["next"].clone());
    sandbox.write("all/a/t.jsonl", format!("\u{feff}{}\r\n", rows.replace('\n', "\r\n")));
    sandbox.write("all/b/t.json", format!("[{}]", rows.trim().replace('\n', ",")));
    sandbox.write("all/law_test.csv", "\"Why, then?\",a,b,c,d,A\r\n\r\nWho?,a,b,c,d,D\r\n");
    let found = sandbox.json("eval tiny --tasks all");
    assert_eq!([&found["tasks"]["all/a/t.jsonl"], &found["tasks"]["all/b/t.json"]], [&wanted; 2]);
    assert_eq!(found["task_scores"][2]["questions"], 2);

    sandbox.write("mixed.jsonl", rows + &text(&sandbox, "word.jsonl"));
    sandbox.write("empty.jsonl", "\n");
    sandbox
        .write("long.jsonl", json!({ "context": "a cat ".repeat(900), "choices": ["a", "b"], "gold": 0 }).to_string());
    assert!(sandbox.succeed("eval tiny --tasks long.jsonl")[1].contains("lose their start"));
    sandbox.fail(&format!("{QUICK} --tasks mixed.jsonl"), 1, &["mixed.jsonl, line 41", "a file of its own"]);
    sandbox.fail("eval tiny --tasks empty.jsonl", 1, &["no rows"]);
    sandbox.fail("eval tiny --tasks word.jsonl word.jsonl", 2, &["twice"]);
}

#[test]
fn compare_answers_the_users_prompts_and_replaces_only_its_own_page() {
    let sandbox = Sandbox::new();
    sandbox.succeed("quantize --model tiny --method rtn --format packed --output small");
    sandbox.write("prompts.txt", "Once upon a time\r\n\r\n<b>One day</b>\r\n");
    let found = sandbox.json("compare tiny small --prompts prompts.txt --output page.html");
    assert_eq!(found["prompts"], json!(["Once upon a time", "<b>One day</b>"]));
    assert!(
        found["models"]
            .as_array()
            .unwrap()
            .iter()
            .all(|own| own["answers"][1].is_string() && number(&own["tokens_per_second"]) > 0.0)
    );
    assert!(!text(&sandbox, "page.html").contains("<b>"));
    sandbox.succeed("compare tiny small --output page.html");
    sandbox.fail("compare tiny small --output small/report.html", 1, &["--force"]);
    sandbox.fail("compare tiny small --output page.txt", 2, &[".html"]);
    sandbox.write("prompts.txt", "a cat ".repeat(900));
    sandbox.fail("compare tiny small --prompts prompts.txt", 1, &["shorten it"]);
}

#[test]
fn a_dry_run_estimates_time_and_disk() {
    let sandbox = Sandbox::new();
    let estimate = |flags| sandbox.json(&format!("{QUICK} --dry-run {flags}"))["estimate"].clone();
    let [fast, balanced, max] = ["", "--effort balanced", "--effort max --minutes 7"].map(estimate);
    let weights = number(&sandbox.json(QUICK)["sizes"]["output_bytes"]);
    assert_eq!([&fast, &balanced].map(|own| number(&own["disk_bytes"])), [weights, 2.0 * weights]);
    assert!(number(&fast["seconds"]) > 0.0 && number(&max["seconds"]) > 420.0);
}
