//! Jobs that are stopped, and taken up again.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::Mutex;

use safetensors::Dtype;
use tb_prune_host::{Effort, Error, Event, Job, Observer};

use crate::support::*;

const LONG: &str = "--model tiny --samples 16 --seq-len 64 --effort max --epochs 3 --distill-tokens 16000";

/// Cancels a job as soon as it has said some words.
struct Stopper {
    words: &'static str,
    log: Mutex<String>,
}

impl Observer for Stopper {
    fn notify(&self, event: Event<'_>) {
        *self.log.lock().unwrap() += &match event {
            Event::Message(_, message) => format!("{message}\n"),
            Event::Progress { stage, done, .. } => format!("{stage} {done}\n"),
            _ => String::new(),
        };
    }

    fn is_cancelled(&self) -> bool {
        self.log.lock().unwrap().contains(self.words)
    }
}

/// A job that has been frozen just after it logged some words.
struct Frozen(Child, Lines<BufReader<ChildStderr>>);

impl Frozen {
    fn at(sandbox: &Sandbox, job: &str, words: &str) -> Self {
        let mut child =
            sandbox.command(&format!("{job} -v")).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains(words)), "{job} never said {words:?}");
        let frozen = Self(child, log);
        frozen.signal("STOP");
        frozen
    }

    fn signal(&self, name: &str) {
        assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.0.id())]).status().unwrap().success());
    }

    /// Gives the rest of its log.
    fn end(mut self, signal: &str) -> String {
        self.signal(signal);
        self.signal("CONT");
        let log = self.1.map(Result::unwrap).collect();
        assert!(!self.0.wait().unwrap().success(), "{log}");
        log
    }
}

fn workplace(sandbox: &Sandbox) -> String {
    sandbox.list(".").into_iter().find(|name| name.starts_with(".tb-prune-partial")).unwrap()
}

/// Runs a job with one seed after another, until the guard keeps its distillation. On so little text, that depends on
/// how the CPU rounds. Gives the seed and the report.
fn distil_whole(sandbox: &Sandbox, command: &str) -> (u64, serde_json::Value) {
    let mut runs = (0..8).map(|seed| (seed, sandbox.json(&format!("{command} --seed {seed} --force"))));
    runs.find(|(_, report)| report["applied_effort"] == "max").expect("the guard keeps a distillation")
}

#[test]
fn a_job_that_also_quantizes_gives_the_same_bytes_wherever_it_is_stopped() {
    let sandbox = Sandbox::new();
    sandbox.edit_tensors("tiny", |tensors| {
        tensors.values_mut().for_each(|tensor| tensor.store(Dtype::F16, tensor.values()))
    });
    let (seed, _) = distil_whole(&sandbox, &format!("{LONG} --weights int4 --output whole.gguf"));
    let command = format!("{LONG} --weights int4 --seed {seed}");
    let mut job = Job::default();
    (job.model, job.output, job.resume) = (Some(sandbox.path("tiny")), Some(sandbox.path("out.gguf")), true);
    (job.samples, job.seq_len, job.effort, job.weights) = (Some(16), Some(64), Some(Effort::Max), "int4".parse().ok());
    (job.tuning.epochs, job.tuning.distill_tokens, job.seed) = (Some(3), Some(16_000), seed);
    for words in ["layers.1.self_attn.o_proj.weight: gptq", "rounding 0", "block 2:", "distilled on 9216"] {
        let stopper = Stopper { words, log: Mutex::default() };
        assert!(matches!(tb_prune_host::prune(&job, &stopper), Err(Error::Cancelled)), "{words}");
    }
    sandbox.fail(&format!("{command} --output out.gguf --resume --positive-scales"), 1, &["another quantization"]);
    assert!(sandbox.succeed(&format!("{command} --output out.gguf --resume"))[1].contains("resuming after 4 stages"));
    assert!(sandbox.read("out.gguf") == sandbox.read("whole.gguf"));
}

#[test]
fn a_recovery_goes_on_where_it_was_in_its_files_unless_they_or_the_teacher_have_changed() {
    let sandbox = Sandbox::new();
    sandbox.succeed("--model tiny --method magnitude");
    let command = "recover --model tiny-2of4 --teacher tiny --calibration text.jsonl --samples 16 --seq-len 64";
    let command = format!("{command} --distill-tokens 16000");
    sandbox.succeed(&format!("{command} --output whole"));
    let mut job = Job::default();
    [job.model, job.teacher, job.output] = ["tiny-2of4", "tiny", "out"].map(|name| Some(sandbox.path(name)));
    (job.samples, job.seq_len, job.calibration) = (Some(16), Some(64), vec![sandbox.path("text.jsonl")]);
    job.tuning.distill_tokens = Some(16_000);
    let stopper = Stopper { words: "distilled on 9216", log: Mutex::default() };
    assert!(matches!(tb_prune_host::recover(&job, &stopper), Err(Error::Cancelled)));

    let (resume, text) = (format!("{command} --output out --resume"), sandbox.read("text.jsonl"));
    let rows = Vec::from_iter(text.split_inclusive(|&byte| byte == b'\n'));
    sandbox.write("text.jsonl", [&rows[..20], &rows[21..]].concat().concat());
    sandbox.fail(&resume, 1, &["text has changed"]);
    sandbox.write("text.jsonl", &text);
    sandbox.succeed("convert tiny other --format hf --dtype f32");
    sandbox.fail(&format!("{resume} --teacher other"), 1, &["another model"]);
    sandbox.succeed(&resume);
    assert!(sandbox.read("out/model.safetensors") == sandbox.read("whole/model.safetensors"));
}

#[test]
fn a_job_that_is_stopped_in_every_stage_gives_the_bytes_of_an_unbroken_one() {
    let sandbox = Sandbox::new();
    // f16 rounds weights differently from the device, which a resumed job must not notice.
    sandbox.edit_tensors("tiny", |tensors| {
        tensors.values_mut().for_each(|tensor| tensor.store(Dtype::F16, tensor.values()))
    });
    sandbox.shard();
    let (seed, whole) = distil_whole(&sandbox, &format!("{LONG} --output whole"));
    let mut job = Job::default();
    (job.model, job.output, job.resume) = (Some(sandbox.path("tiny")), Some(sandbox.path("out")), true);
    (job.samples, job.seq_len, job.effort) = (Some(16), Some(64), Some(Effort::Max));
    (job.tuning.epochs, job.tuning.distill_tokens, job.seed) = (Some(3), Some(16_000), seed);
    for (number, words) in [
        "layers.1.self_attn.o_proj",
        "layers.3.mlp.up_proj",
        "block 0:",
        "block 2:",
        "distilling 16",
        "distilled on 9216",
    ]
    .into_iter()
    .enumerate()
    {
        let stopper = Stopper { words, log: Mutex::default() };
        assert!(matches!(tb_prune_host::prune(&job, &stopper), Err(Error::Cancelled)), "{words}");
        let log = stopper.log.into_inner().unwrap();
        assert!(log.contains("add --resume") && !sandbox.path("out").exists(), "{log}");
        assert_eq!(
            [log.contains("writing text"), log.contains("layers.0.mlp"), log.contains("block 0:")],
            [0, 0, 2].map(|step| step == number),
            "{log}"
        );
    }
    let [report, log] = sandbox.succeed(&format!("{LONG} --seed {seed} --output out --resume -v --json"));
    assert!(log.contains("resuming after 2 stages") && !log.contains("distilled on 5120"), "{log}");
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert!(
        ["layers", "stages", "fallbacks", "distilled_tokens", "curves", "text_hash"]
            .iter()
            .all(|key| report[key] == whole[key])
    );
    for shard in ["a", "b"] {
        assert!(
            sandbox.read(&format!("out/{shard}.safetensors")) == sandbox.read(&format!("whole/{shard}.safetensors"))
        );
    }
    assert_eq!(sandbox.list("."), ["out", "text.jsonl", "tiny", "whole"]);
}

#[test]
fn a_job_that_is_killed_gives_them_too() {
    let sandbox = Sandbox::new();
    let job = "--model tiny --calibration text.jsonl --effort balanced --samples 32";
    sandbox.succeed(&format!("{job} --output whole"));
    Frozen::at(&sandbox, &format!("{job} --output out"), "block 0:").end("KILL");
    assert!(sandbox.succeed(&format!("{job} --output out --resume"))[1].contains("resuming after 1 stages"));
    assert!(sandbox.read("out/model.safetensors") == sandbox.read("whole/model.safetensors"));
}

#[test]
fn unfinished_work_is_neither_shared_nor_lost_nor_mixed_with_another_job() {
    let sandbox = Sandbox::new();
    let job = "--model tiny --calibration text.jsonl --effort balanced --samples 32 --output out";
    let first = Frozen::at(&sandbox, job, "layers.2.self_attn.q_proj");
    for flag in ["", "--force", "--resume"] {
        sandbox.fail(&format!("{job} {flag}"), 1, &["another job is writing"]);
    }
    assert!(first.end("INT").contains("cancelled"));
    sandbox.fail(job, 1, &["--resume", "--force"]);
    for (flags, word) in [
        ("--seed 1", "seed"),
        ("--effort fast", "effort"),
        ("--sparsity 4:8", "sparsity"),
        ("--exclude *.0.*", "layers"),
        ("--epochs 2", "tuning"),
    ] {
        sandbox.fail(&format!("{job} --resume {flags}"), 1, &[&format!("another {word}")]);
    }
    let record = format!("{}/resume.json", workplace(&sandbox));
    for (file, edit, word) in
        [("text.jsonl", 30, "another text"), ("tiny/model.safetensors", 9000, "another model"), (&record, 0, "damaged")]
    {
        let whole = sandbox.read(file);
        sandbox.write(file, [&whole[..edit], &[whole[edit] ^ 1], &whole[edit + 1..]].concat());
        sandbox.fail(&format!("{job} --resume"), 1, &[word]);
        sandbox.write(file, whole);
    }
    assert!(!sandbox.succeed(&format!("{job} --force"))[1].contains("resuming"));
    assert_eq!(sandbox.list("."), ["out", "text.jsonl", "tiny"]);
}

#[test]
fn a_job_is_found_again_when_its_outputs_parent_has_appeared() {
    let sandbox = Sandbox::new();
    let job = "--model tiny --calibration text.jsonl --effort balanced --samples 32 --output runs/today/out";
    let first = Frozen::at(&sandbox, job, "block 0:");
    sandbox.write("runs/today/log", "");
    sandbox.fail(&format!("{job} --resume"), 1, &["another job is writing"]);
    first.end("KILL");
    assert!(sandbox.succeed(&format!("{job} --resume"))[1].contains("resuming after 1 stages"));
    assert_eq!(sandbox.list("."), ["runs", "text.jsonl", "tiny"]);
}

#[test]
fn resuming_a_finished_job_gives_its_report_and_changes_nothing() {
    let sandbox = Sandbox::new();
    let job = format!("{QUICK} --output out --resume");
    let first = sandbox.json(&job);
    // A kill just after the result has got its name leaves the record, without the draft that it speaks of.
    sandbox.write(".tb-prune-partial-8bb391102a99f3c9/resume.json", r#"{"steps": 1}"#);
    for flags in ["", "--force", "--max-memory 1GiB"] {
        assert_eq!(sandbox.json(&format!("{job} {flags}")), first, "{flags}");
    }
    assert_eq!(sandbox.list("."), ["out", "text.jsonl", "tiny"]);
    sandbox.succeed(&format!("{job} --dry-run"));
    for flags in ["--seed 1", "--format packed", "--dtype f32", "--keep-order", "--seed 1 --dry-run"] {
        sandbox.fail(&format!("{job} {flags}"), 1, &["out exists"]);
    }
    let other = "--model tiny --calibration text.jsonl --effort balanced --samples 32 --output out --force";
    Frozen::at(&sandbox, other, "block 0:").end("KILL");
    assert!(sandbox.json(&job) == first && sandbox.path(&format!("{}/resume.json", workplace(&sandbox))).exists());
    sandbox.succeed("convert out copy --format hf --dtype f32");
    sandbox.fail(&format!("{QUICK} --output copy --resume"), 1, &["copy exists"]);
}

#[test]
fn a_resumed_job_saves_its_text_and_takes_no_other_file_for_it() {
    let sandbox = Sandbox::new();
    let job = "--model tiny --samples 32 --seq-len 64 --effort balanced --output out";
    Frozen::at(&sandbox, &format!("{job} --save-calibration first.jsonl"), "block 0:").end("KILL");
    sandbox.write("other.jsonl", "mine");
    sandbox.fail(&format!("{job} --resume --save-calibration other.jsonl"), 1, &["other.jsonl exists"]);
    Frozen::at(&sandbox, &format!("{job} --resume --save-calibration first.jsonl"), "resuming").end("KILL");
    sandbox.succeed(&format!("{job} --resume --save-calibration second.jsonl"));
    assert!(sandbox.read("second.jsonl") == sandbox.read("first.jsonl") && sandbox.read("other.jsonl") == b"mine");
}

/// A limit on the size of files fails a write as a full disk does. It lets the drafts through, but not the `.tbm`.
#[test]
fn a_job_that_ran_out_of_disk_goes_on_when_there_is_room() {
    let sandbox = Sandbox::new();
    let job = format!("{QUICK} --effort fast --format tb --tbm-only");
    let script = format!("trap '' XFSZ; ulimit -f 1000; exec \"$0\" {job}");
    let mut limited = Command::new("bash");
    let failed =
        limited.args(["-c", &script, env!("CARGO_BIN_EXE_tb-prune")]).current_dir(sandbox.path(".")).output().unwrap();
    let log = String::from_utf8(failed.stderr).unwrap();
    assert!(
        failed.status.code() == Some(1) && log.contains("cannot write") && !sandbox.path("output.tb").exists(),
        "{log}"
    );
    assert!(sandbox.succeed(&format!("{job} --resume"))[1].contains("resuming after 1 stages"));
    sandbox.succeed(&format!("{job} --output whole"));
    assert!(sandbox.read("output.tb/model.tbm") == sandbox.read("whole/model.tbm"));
}

#[test]
fn a_job_of_version_1_is_taken_up() {
    takes_up_the_fixture(1);
}

#[test]
fn a_job_of_version_2_is_taken_up() {
    takes_up_the_fixture(2);
}

/// The text and the drafts have not changed their formats, so all versions share those of version 1.
fn takes_up_the_fixture(version: u32) {
    let sandbox = Sandbox::new();
    for (file, version) in
        [("resume.json", version), ("text.u32", 1), ("distil.state", version), ("draft-0/model.safetensors", 1)]
    {
        let stored = std::fs::read(format!("{ROOT}/tests/fixtures/resume-v{version}/{file}")).unwrap();
        sandbox.write(&format!(".tb-prune-partial-8bb391102a99f3c9/{file}"), stored);
    }
    // Both compute as the CPU that began it did.
    let tier = if cfg!(target_arch = "aarch64") { "neon" } else { "avx2" };
    let job = "--model tiny --include *.3.mlp.down_proj --samples 16 --seq-len 64 --effort max --distill-tokens 16000";
    let resumed = format!("{job} --device cpu:{tier} --output out --resume");
    for (flags, word) in [("--keep-order", "reorders_channels"), ("--epochs 2", "tuning"), ("--seed 1", "seed")] {
        sandbox.fail(&format!("{resumed} {flags}"), 1, &[&format!("another {word}")]);
    }
    let [report, log] = sandbox.succeed(&format!("{resumed} -v --json"));
    assert!(log.contains("resuming after 2 stages") && !log.contains("distilled on 5120 "), "{log}");
    // Weights that were read back wrongly would be far from the dense model.
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert!(report["distilled_tokens"] == 16_000 && number(&report["stages"][2]["kl_divergence"]) < 0.01, "{report}");
    assert_eq!(sandbox.json("verify out")["layers"], 1);
}
