//! Jobs on a device with little memory of its own. A CPU stands in for such a card.

mod experts;
mod ranks;
mod threads;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Inputs, Job, Machine, PlannedJob, Recipe};
use crate::backend::Host;
use crate::backend::cpu::{Cpu, Tier};
use crate::device::{Device, DeviceInfo, Engine, Op};
use crate::journal::Journal;
use crate::report::Report;
use crate::types::{Effort, Error, Event, Method, Observer, Result, Silent};

const MIB: u64 = 1 << 20;
/// Just enough for the guard, whose logits are the most that these jobs cannot move to the host.
const SMALL_CARD: u64 = 36 * MIB;

/// A device that refuses any allocation over a size, whatever it has said is free.
struct Card(Host<Cpu>, u64);

impl Device for Card {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        if bytes > self.1 { Err(Error::Device("out of memory".into())) } else { self.0.reserve(bytes) }
    }

    unsafe fn execute(&self, op: &Op) -> Result<()> {
        // SAFETY: the arena is the inner device's, so the caller's guarantees hold for it.
        unsafe { self.0.execute(op) }
    }

    unsafe fn repeat(&self, ops: &std::sync::Arc<[Op]>) -> Result<()> {
        // SAFETY: the arena is the inner device's, so the caller's guarantees hold for it.
        unsafe { self.0.repeat(ops) }
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the arena is the inner device's, so the caller's guarantees hold for it.
        unsafe { self.0.upload(address, bytes) }
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the arena is the inner device's, so the caller's guarantees hold for it.
        unsafe { self.0.download(address, bytes) }
    }
}

#[derive(Clone, Copy)]
struct Memory {
    /// What the card says is free, and what it really gives.
    free: u64,
    given: u64,
    host: u64,
}

const PLENTY: Memory = Memory { free: u64::MAX, given: u64::MAX, host: u64::MAX };

/// Gives the report, and on rank 0 the weights.
fn run(job: &Job, memory: Memory) -> Result<(Report, Vec<u8>)> {
    run_within(job, memory, memory.free, &Silent)
}

/// The same, where the stages plan for so much room whatever the card has.
fn run_within(job: &Job, memory: Memory, room: u64, observer: &dyn Observer) -> Result<(Report, Vec<u8>)> {
    let (mut journal, inputs) = (Journal::new(observer), Inputs::open(job, false, &Silent)?);
    let mut engine = Engine::new(Card(Host::new(Cpu::new(Tier::best())), memory.given));
    engine.limit(memory.free);
    let machine = Machine {
        device: engine.info().clone(),
        tier: None,
        room: room.min(engine.room()),
        host_room: Some(memory.host),
        rank: job.rank,
        transport: (job.rank.count > 1).then(|| Box::new(threads::Threads) as _),
    };
    let recipe = Recipe::new(job, &inputs, machine, &mut journal)?;
    let planned = PlannedJob::new(&recipe, &mut journal)?;
    planned.check_memory(&engine)?;
    let report = planned.execute(&mut engine, journal)?;
    let weights = (job.rank.index == 0).then(|| std::fs::read(inputs.output.path.join("model.safetensors")).unwrap());
    Ok((report, weights.unwrap_or_default()))
}

/// A job whose activations are more than all else that it holds.
fn job_in(folder: &Path, effort: Effort, samples: u64) -> Job {
    let stories = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/assets/tiny-llama/stories.jsonl")).unwrap();
    std::fs::write(folder.join("text.jsonl"), stories.repeat(4)).unwrap();
    let mut job = Job { effort: Some(effort), samples: Some(samples), force: true, ..Job::default() };
    (job.calibration, job.output) = (vec![folder.join("text.jsonl")], Some(folder.join("out")));
    (job.include, job.tuning.epochs) = (vec!["*.1.*".into()], (effort > Effort::Fast).then_some(1));
    job
}

#[test]
fn activations_move_to_the_host_to_fit_and_no_byte_changes() {
    let folder = tempfile::tempdir().unwrap();
    for (effort, samples) in [(Effort::Balanced, 200), (Effort::Fast, 400)] {
        let job = job_in(folder.path(), effort, samples);
        let (roomy, wanted) = run(&job, PLENTY).unwrap();
        let (tight, found) = run(&job, Memory { free: SMALL_CARD, ..PLENTY }).unwrap();
        assert!(tight.plan.peak_device_bytes < roomy.plan.peak_device_bytes && found == wanted, "{effort}");

        let refusal = |memory| run(&job, memory).unwrap_err().to_string();
        let least = format!("needs {:.1} MiB", tight.plan.peak_device_bytes as f64 / MIB as f64);
        assert!(refusal(Memory { free: MIB, ..PLENTY }).contains(&least), "{effort}");
        assert!(
            refusal(Memory { free: SMALL_CARD, host: 8 * MIB, ..PLENTY }).contains("the host's memory"),
            "{effort}"
        );
    }
}

#[test]
fn a_card_that_gives_less_than_it_called_free_gets_a_smaller_layout() {
    let folder = tempfile::tempdir().unwrap();
    let job = job_in(folder.path(), Effort::Fast, 400);
    let (report, found) = run(&job, Memory { given: SMALL_CARD, ..PLENTY }).unwrap();
    assert!(report.plan.peak_device_bytes <= SMALL_CARD && report.fallbacks.iter().any(|own| own.subject == "memory"));
    assert!(found == run(&job, PLENTY).unwrap().1);
    assert!(run(&job, Memory { given: MIB, ..PLENTY }).unwrap_err().to_string().contains("out of memory"));
}

#[test]
fn only_a_gpu_that_prunes_and_distils_on_its_own_text_writes_more_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let model = Some(concat!(env!("CARGO_MANIFEST_DIR"), "/assets/tiny-llama").into());
    let job = Job { model, effort: Some(Effort::Max), output: Some(folder.path().join("out")), ..Job::default() };
    let windows_and_epochs = |job: &Job, is_gpu| {
        let (mut journal, inputs) = (Journal::new(&Silent), Inputs::open(job, false, &Silent).unwrap());
        let device = DeviceInfo { is_gpu, ..Host::new(Cpu::new(Tier::best())).info().clone() };
        let machine = Machine { device, tier: None, room: u64::MAX, host_room: None, rank: job.rank, transport: None };
        let recipe = Recipe::new(job, &inputs, machine, &mut journal).unwrap();
        let plan = PlannedJob::new(&recipe, &mut journal).unwrap().plan;
        (plan.calibration_tokens / plan.seq_len, plan.tuning.unwrap().epochs.unwrap())
    };
    assert_eq!([true, false].map(|is_gpu| windows_and_epochs(&job, is_gpu)), [(768, 2), (16, 6)]);
    assert_eq!(windows_and_epochs(&Job { effort: Some(Effort::Balanced), ..job.clone() }, true), (128, 6));
    assert_eq!(windows_and_epochs(&Job { samples: Some(300), ..job.clone() }, true), (300, 6));

    // A job that is resumed keeps the text that it began with.
    let workplace = Inputs::open(&job, false, &Silent).unwrap().output.destination.workplace();
    std::fs::create_dir(&workplace).unwrap();
    for (windows, epochs) in [(128, 6), (768, 2)] {
        let state = serde_json::json!({ "job": { "calibration_tokens": windows * 256 } });
        std::fs::write(workplace.join("resume.json"), state.to_string()).unwrap();
        assert_eq!(windows_and_epochs(&Job { resume: true, ..job.clone() }, true), (windows, epochs));
    }
}

/// Cancels a job after distillation's first round.
#[derive(Default)]
struct Stopper(AtomicBool);

impl Observer for Stopper {
    fn notify(&self, event: Event<'_>) {
        self.0
            .fetch_or(matches!(event, Event::Message(_, text) if text.starts_with("distilled on")), Ordering::Relaxed);
    }

    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

#[test]
fn distillation_with_one_block_on_the_card_gives_the_same_bytes_and_resumes_on_a_larger_one() {
    let folder = tempfile::tempdir().unwrap();
    for weights in [None, "int4".parse().ok()] {
        let mut job = Job { weights, include: Vec::new(), seq_len: Some(32), ..job_in(folder.path(), Effort::Max, 16) };
        (job.exclude, job.tuning.distill_tokens) = (vec!["*.2.mlp.*".into()], Some(1024));
        // A poor start makes sure that the guard keeps the distillation, whose bytes are to be compared.
        job.method = Some(Method::Magnitude);
        let (report, wanted) = run(&job, PLENTY).unwrap();
        assert_eq!(report.applied_effort, Some(Effort::Max));
        assert!(run_within(&job, PLENTY, 1, &Silent).unwrap().1 == wanted, "{weights:?}");

        // The host has room for the text's activations, and not for the student.
        let refusal = run_within(&job, Memory { host: 3 * MIB / 4, ..PLENTY }, 1, &Silent).unwrap_err();
        assert!(refusal.to_string().contains("the host's memory"), "{refusal}");

        for [first, second] in [[1, u64::MAX], [u64::MAX, 1]] {
            std::fs::remove_dir_all(folder.path().join("out")).unwrap();
            assert!(matches!(run_within(&job, PLENTY, first, &Stopper::default()), Err(Error::Cancelled)));
            let resumed = Job { resume: true, force: false, ..job.clone() };
            assert!(run_within(&resumed, PLENTY, second, &Silent).unwrap().1 == wanted, "{weights:?} {first}");
        }
    }
}
