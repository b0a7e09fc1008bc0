//! What a job may replace.

use crate::support::*;

#[test]
fn an_existing_output_needs_force() {
    let sandbox = Sandbox::new();
    ["config.json", "model.safetensors", "notes"].iter().for_each(|name| sandbox.write(&format!("out/{name}"), "mine"));
    sandbox.fail(&format!("{QUICK} --output out"), 1, &["out exists", "--force"]);
    sandbox.fail(&format!("{QUICK} --output out --force --calibration none.txt"), 1, &["none.txt"]);
    assert_eq!(sandbox.list("out"), ["config.json", "model.safetensors", "notes"]);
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

#[test]
fn force_replaces_nothing_but_a_model() {
    let sandbox = Sandbox::new();
    let kept = ["papers/letter.txt", "project/model.safetensors", "project/train.py", "app/config.json", "notes.txt"];
    kept.iter().for_each(|name| sandbox.write(name, "the only copy"));
    for output in ["papers", "project", "app", "notes.txt"] {
        for command in [&format!("{QUICK} --output"), "--mock-size 64 --output", "convert tiny --format packed"] {
            sandbox.fail(&format!("{command} {output} --force"), 1, &["is not a model"]);
        }
    }
    assert!(kept.iter().all(|name| sandbox.read(name) == b"the only copy"));
}

#[cfg(unix)]
#[test]
fn nothing_is_replaced_through_a_link() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("elsewhere")).unwrap();
    std::os::unix::fs::symlink("elsewhere", sandbox.path("link")).unwrap();
    sandbox.succeed("--method magnitude --output link");
    let first = sandbox.read("elsewhere/model.safetensors");
    for output in ["link", "link/"] {
        sandbox.fail(&format!("{QUICK} --output {output} --force"), 1, &["is a link"]);
    }
    sandbox.write("papers/letter.txt", "the only copy");
    std::os::unix::fs::symlink("../papers", sandbox.path("elsewhere/papers")).unwrap();
    assert!(sandbox.read("elsewhere/model.safetensors") == first);
    sandbox.succeed(&format!("{QUICK} --output elsewhere --force"));
    assert_eq!(sandbox.list("papers"), ["letter.txt"]);
}

#[test]
fn the_mock_job_leaves_a_real_result_alone() {
    let sandbox = Sandbox::new();
    sandbox.succeed("--model tiny --method magnitude --format tb");
    sandbox.fail("--mock-size 64", 1, &["output.tb exists"]);
}

#[test]
fn a_dry_run_refuses_an_output_that_cannot_be_written() {
    let sandbox = Sandbox::new();
    sandbox.fail(&format!("{QUICK} --dry-run --output text.jsonl/out"), 1, &["text.jsonl is not a folder"]);
    #[cfg(target_os = "linux")]
    sandbox.fail(&format!("{QUICK} --dry-run --output /proc/out"), 1, &["cannot write"]);
}

#[test]
fn a_name_or_an_empty_value_never_gives_something_else() {
    let sandbox = Sandbox::new();
    for name in ["tiny.ggml", "tiny.GGML", "tiny.safetensors", "tiny.onnx"] {
        sandbox.fail(&format!("convert tiny {name}"), 2, &["name a folder"]);
        sandbox.fail(&format!("{QUICK} --output {name}"), 2, &["name a folder"]);
    }
    sandbox.fail("--model=", 2, &["--model is empty"]);
}

/// Runs a shell script in which `out` is a mount point, with the files of `volume` in it.
#[cfg(target_os = "linux")]
fn with_mount(sandbox: &Sandbox, script: &str) {
    ["volume", "out"].iter().for_each(|name| std::fs::create_dir_all(sandbox.path(name)).unwrap());
    let script = format!("set -e; mount --bind volume out; {script}");
    let mut shell = std::process::Command::new("unshare");
    shell.args(["--map-root-user", "--mount", "sh", "-c", &script, env!("CARGO_BIN_EXE_tb-prune")]);
    let output = shell.current_dir(sandbox.path(".")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs unshare, and user namespaces"]
fn a_mount_point_is_filled_in_place() {
    let sandbox = Sandbox::new();
    let job = "--model tiny --method magnitude --resume";
    sandbox.succeed(&format!("{job} --sparsity 1:4 --output wanted"));
    let is_wanted = || {
        assert_eq!(sandbox.list("volume"), sandbox.list("wanted"));
        assert!(sandbox.read("volume/model.safetensors") == sandbox.read("wanted/model.safetensors"));
    };
    with_mount(
        &sandbox,
        &format!("$0 {job} --format packed --output out; $0 {job} --sparsity 1:4 --output out --force"),
    );
    is_wanted();

    // This is how a job leaves it that is killed when it has moved in only some of its files.
    let hidden = "out/.tb-prune-partial-2d06800538d394c2";
    let cut_short = format!("mkdir -p {hidden}/old {hidden}/result; mv out/model.* out/report.json {hidden}/result");
    with_mount(&sandbox, &format!("{cut_short}; $0 {job} --sparsity 1:4 --output out 2>&1 | grep 'finished result'"));
    is_wanted();
}
