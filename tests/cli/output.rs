//! What a job may replace.

use crate::support::*;

#[test]
fn an_existing_output_needs_force() {
    let sandbox = Sandbox::new();
    sandbox.write("out/notes", "mine");
    sandbox.fail(&format!("{QUICK} --output out"), 1, &["out exists", "--force"]);
    sandbox.fail(&format!("{QUICK} --output out --force --calibration none.txt"), 1, &["none.txt"]);
    assert_eq!(sandbox.list("out"), ["notes"]);
    sandbox.succeed(&format!("{QUICK} --output out --force"));
    assert_eq!(
        sandbox.list("out"),
        [
            "README.md",
            "config.json",
            "model.safetensors",
            "report.html",
            "report.json",
            "tokenizer.json",
            "tokenizer_config.json"
        ]
    );
    sandbox.fail("--output out", 1, &["--force"]);
}

#[test]
fn an_earlier_demo_that_someone_added_to_is_kept() {
    let sandbox = Sandbox::new();
    sandbox.succeed("--method magnitude");
    sandbox.write("tiny-llama-2of4/notes", "mine");
    sandbox.fail("--method magnitude", 1, &["--force"]);
}

#[test]
fn force_never_replaces_an_input_or_the_working_folder() {
    let sandbox = Sandbox::new();
    for output in ["tiny", "./tiny/", "none/../tiny", "tiny/model.safetensors", "tiny/config.json", "text.jsonl", "."] {
        sandbox.fail(&format!("{QUICK} --force --output {output}"), 1, &["would replace"]);
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("tiny", sandbox.path("link")).unwrap();
        sandbox.fail(&format!("{QUICK} --force --output link"), 1, &["would replace"]);
    }
    sandbox.fail(&format!("{QUICK} --output text.jsonl/out"), 1, &["cannot write"]);
}
