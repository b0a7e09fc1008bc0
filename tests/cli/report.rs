//! What a result says of itself, and the program's own manual. tests/browser looks at the page.

use serde_json::{Value, json};

use crate::support::*;

fn text(sandbox: &Sandbox, file: &str) -> String {
    String::from_utf8(sandbox.read(file)).unwrap()
}

#[test]
fn the_page_and_the_card_have_the_reports_figures_and_travel_with_the_model() {
    let sandbox = Sandbox::new();
    let report = sandbox.json(&format!("{QUICK} --effort fast --output out"));
    let [source, output] = ["tiny", "out"].map(|model| sandbox.json(&format!("inspect {model}")));
    let sizes = json!({"source_bytes": source["stored_bytes"], "output_bytes": output["stored_bytes"], "packed_bytes": output["packed_bytes"]});
    assert_eq!(report["sizes"], sizes);
    sandbox.succeed("convert out wide --format tb");
    assert!(text(&sandbox, "wide/README.md").contains("866.0 KiB stored"));
    for file in ["out/report.html", "out/README.md", "wide/report.html", "wide/README.md"] {
        let [dense, pruned] =
            ["dense_perplexity", "pruned_perplexity"].map(|key| format!("{:.2}", number(&report[key])));
        for words in [&dense, &pruned, "433.0 KiB", "tiny pruned to 2:4", report["command"].as_str().unwrap()] {
            assert!(text(&sandbox, file).contains(words), "{file}: {words}");
        }
    }
}

#[test]
fn a_card_that_someone_edited_is_never_lost() {
    let sandbox = Sandbox::new();
    for _ in 0..2 {
        sandbox.succeed("--method magnitude --output out");
    }
    sandbox.write("out/README.md", "Mine.");
    sandbox.fail("--method magnitude --output out", 1, &["--force"]);
    sandbox.succeed("convert out other");
    assert_eq!(text(&sandbox, "other/README.md"), "Mine.");
}

#[cfg(target_os = "linux")]
#[test]
fn the_command_repeats_the_run_in_a_shell_whatever_the_names() {
    use std::os::unix::ffi::OsStrExt;

    let sandbox = Sandbox::new();
    let model = std::ffi::OsStr::from_bytes(b"-it's \"$(touch x)\" `id`\n```\n<img src=x>|[a](b)*;\\\r\xff\n");
    std::fs::rename(sandbox.path("tiny"), sandbox.path("").join(model)).unwrap();
    sandbox.write("~a&b.jsonl", text(&sandbox, "text.jsonl").replace("\"text\"", "\"$HOME\""));
    for flags in [
        "--sparsity 4:8 --keep-order --effort balanced --epochs 1 --optimizer sgd --seed 7 --dtype f32",
        "--method ehap --strategy iterative --rounds 2 --damping 0.5 --normalize-fisher --redistribution uniform",
    ] {
        let job =
            "--calibration ~a&b.jsonl --text-field $HOME --samples 4 --seq-len 32 --include *.1.* --exclude *k_proj";
        let mut flag = std::ffi::OsString::from("--model=");
        flag.push(model);
        assert!(sandbox.command(&format!("{job} {flags} --output out")).arg(flag).output().unwrap().status.success());
        let result = || {
            let mut report: Value = serde_json::from_slice(&sandbox.read("out/report.json")).unwrap();
            report["seconds"].take();
            report["tokens_per_second"].take();
            (report, sandbox.read("out/model.safetensors"))
        };
        let (first, names, card) = (result(), sandbox.list("out"), text(&sandbox, "out/README.md"));
        let command = first.0["command"].as_str().unwrap();
        let prose = card.strip_suffix(&format!("````sh\n{command}\n````\n")).unwrap();
        let prose = prose.replace(&format!("````sh\n{}\n````", first.0["verdict"]["command"].as_str().unwrap()), "");
        assert!(["<img", "[a]", "`"].iter().all(|markup| !prose.contains(markup)), "{prose}");
        assert!(!text(&sandbox, "out/report.html").contains("<img"));

        std::fs::remove_dir_all(sandbox.path("out")).unwrap();
        let program = std::path::Path::new(env!("CARGO_BIN_EXE_tb-prune")).parent().unwrap();
        let mut shell = std::process::Command::new("/bin/sh");
        let output = shell.args(["-c", command]).env("PATH", program).current_dir(sandbox.path("")).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
        assert!(result() == first && sandbox.list("out") == names, "{command}");
        std::fs::remove_dir_all(sandbox.path("out")).unwrap();
    }
}

#[test]
fn completions_and_the_man_page_know_every_commands_flags() {
    let sandbox = Sandbox::new();
    for command in ["completions bash", "completions ZSH", "completions fish", "manpage"] {
        let printed = sandbox.succeed(command)[0].replace("\\-", "-");
        assert!(["text-field", "windows", "doctor"].iter().all(|word| printed.contains(word)), "{command}");
    }
    sandbox.fail("completions csh", 2, &["bash"]);
}

#[test]
fn the_report_names_the_tier_and_tells_one_text_from_another() {
    let sandbox = Sandbox::new();
    let first = sandbox.json(&format!("{QUICK} --device cpu --output a"));
    let tier = first["device_name"].as_str().unwrap().split(',').next().unwrap();
    assert!(first["command"].as_str().unwrap().contains(&format!("--device cpu:{tier}")), "{first}");
    assert_eq!(sandbox.json(&format!("{QUICK} --method wanda --output b"))["text_hash"], first["text_hash"]);
    sandbox.write("text.jsonl", text(&sandbox, "text.jsonl").replacen(" the ", " a ", 1));
    assert_ne!(sandbox.json(&format!("{QUICK} --output c"))["text_hash"], first["text_hash"]);
}
