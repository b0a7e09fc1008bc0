//! Jobs of several ranks, which are threads here.

use std::panic::resume_unwind;

use super::*;
use crate::commands::{EvalJob, evaluate};
use crate::types::{Level, Optimizer, Rank};

type Outcome = Result<(Report, Vec<u8>)>;

/// Each rank's outcome, or `None` if it died. `run` gets each one's job.
fn together(job: &Job, count: u32, run: impl Fn(Job) -> Outcome + Sync) -> Vec<Option<Outcome>> {
    std::thread::scope(|scope| {
        let start = |index| {
            let (job, run) = (Job { rank: Rank::local(index, count), ..job.clone() }, &run);
            scope.spawn(move || run(job))
        };
        Vec::from_iter((0..count).map(start)).into_iter().map(|thread| thread.join().ok()).collect()
    })
}

/// The outcome of rank 0, whose report all ranks must have. Each plans for the room at its index.
fn succeed(job: &Job, rooms: &[u64]) -> (Report, Vec<u8>) {
    let run = |job: Job| run_within(&job, PLENTY, rooms[job.rank.index as usize], &Silent);
    let mut all = Vec::from_iter(together(job, rooms.len() as u32, run).into_iter().map(|own| own.unwrap().unwrap()));
    assert!(all.iter().all(|(report, _)| *report == all[0].0));
    all.remove(0)
}

const ROOMY: u64 = u64::MAX;

/// A job with every stage, on own text.
fn max_job(folder: &Path) -> Job {
    let mut job = Job { include: Vec::new(), seq_len: Some(32), ..job_in(folder, Effort::Max, 24) };
    (job.model, job.calibration) = (Some(concat!(env!("CARGO_MANIFEST_DIR"), "/assets/tiny-llama").into()), Vec::new());
    (job.tuning.epochs, job.tuning.distill_tokens) = (Some(3), Some(12 * 768));
    job
}

/// The KL divergence of a job's result on much text. The few windows that a job holds out leave too much to chance.
fn divergence(job: &Job) -> f64 {
    let mut scoring = EvalJob::new(job.output.as_ref().unwrap(), &job.calibration);
    (scoring.reference, scoring.seq_len, scoring.windows) = (job.model.clone(), job.seq_len, Some(160));
    evaluate(&scoring, &Silent).unwrap().kl_divergence.unwrap()
}

/// What the solver and block tuning minimize, summed over the model. Rare tokens sway these far less than a KL divergence.
fn errors(report: &Report) -> [f64; 2] {
    let blocks = report.curves.iter().filter(|curve| curve.name.starts_with("block"));
    [
        report.layers.iter().filter_map(|layer| layer.relative_error).sum(),
        blocks.map(|curve| curve.points.last().unwrap()[1]).sum(),
    ]
}

/// Only two ranks distil in the steps of one. Another order of sums moves one run's KL by a quarter, so several are added.
#[test]
fn two_ranks_lose_as_little_as_one() {
    let folder = tempfile::tempdir().unwrap();
    let calibration = vec![folder.path().join("text.jsonl")];
    let job = Job { calibration, seq_len: Some(128), keep_order: true, ..max_job(folder.path()) };
    let [one, two] = [1, 2].map(|count| {
        let of_seed = |seed| {
            succeed(&Job { seed, ..job.clone() }, &vec![ROOMY; count]);
            divergence(&job)
        };
        Vec::from_iter((0..6).map(of_seed))
    });
    assert!(two.iter().sum::<f64>() < 1.15 * one.iter().sum::<f64>(), "{one:?} {two:?}");
}

#[test]
fn several_ranks_do_as_well_as_one_and_repeat_their_bytes_in_any_memory() {
    let folder = tempfile::tempdir().unwrap();
    // Three ranks take larger steps, and so need more epochs for about as many.
    for (weights, count, epochs) in [(None, 2, 3), ("int4".parse().ok(), 3, 4)] {
        let calibration = vec![folder.path().join("text.jsonl")];
        let mut job =
            Job { weights, calibration, seq_len: Some(128), keep_order: count == 2, ..max_job(folder.path()) };
        let (alone, _) = succeed(&job, &[ROOMY]);
        job.tuning.epochs = Some(epochs);
        let (shared, wanted) = succeed(&job, &vec![ROOMY; count]);
        assert_eq!(shared.applied_effort, job.effort);
        for (one, many) in errors(&alone).into_iter().zip(errors(&shared)) {
            assert!((many / one - 1.0).abs() < 0.1, "{count} ranks: {one} {many}");
        }
        assert_eq!((shared.plan.ranks as usize, &shared.text_hash), (count, &alone.text_hash));
        assert!(shared.command.as_ref().unwrap().contains(&format!("--gpus {count}")));
        // The first projection's inputs are the same tokens, so only the order of a sum differs.
        let [one, many] = [&alone, &shared].map(|own| own.layers[0].relative_error.unwrap());
        assert!(weights.is_some() || (many / one - 1.0).abs() < 0.01, "{one} {many}");
        assert!(succeed(&job, &[1, ROOMY, 1][..count]).1 == wanted, "{weights:?}");
    }
}

#[test]
fn each_rank_keeps_only_its_share_of_the_optimizers_state() {
    let folder = tempfile::tempdir().unwrap();
    let offloaded = |count| {
        let job = Job { rank: Rank::local(count - 1, count), ..max_job(folder.path()) };
        let refusal = run_within(&job, Memory { host: 1, ..PLENTY }, 1, &Silent).unwrap_err().to_string();
        let words = Vec::from_iter(refusal.split_once("needs ").unwrap().1.split(' '));
        words[0].parse::<f64>().unwrap() * if words[1] == "MiB" { 1024.0 } else { 1.0 }
    };
    // Each rank has 2 bytes of every weight, and 8 more of those in the blocks that it owns.
    let [one, four] = [1, 4].map(offloaded);
    assert!((0.35..0.45).contains(&(four / one)), "{one} {four}");
}

#[test]
fn ranks_agree_on_the_clock_and_on_their_text() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = Job { method: Some(Method::Magnitude), ..max_job(folder.path()) };
    (job.tuning.distill_tokens, job.tuning.minutes) = (None, 0.02);
    let (alone, shared) = (succeed(&job, &[ROOMY]).0, succeed(&job, &[ROOMY; 2]).0);
    assert!(shared.distilled_tokens > 0 && shared.plan.own_text && shared.text_hash == alone.text_hash);

    let (model, teacher, output) = (job.output.clone(), job.model.clone(), Some(folder.path().join("recovered")));
    let mut job =
        Job { model, teacher, output, method: Some(Method::Recover), samples: Some(7), ..max_job(folder.path()) };
    job.calibration = vec![folder.path().join("text.jsonl")];
    let (report, _) = succeed(&job, &[ROOMY; 2]);
    assert_eq!((report.plan.calibration_tokens, report.distilled_tokens), (8 * 32, 12 * 768));
}

/// Acts once a job has logged some words.
struct Trigger {
    words: &'static str,
    dies: bool,
    has_fired: AtomicBool,
}

impl Observer for Trigger {
    fn notify(&self, event: Event<'_>) {
        if matches!(event, Event::Message(Level::Debug, text) if text.contains(self.words)) {
            self.has_fired.store(true, Ordering::Relaxed);
            if self.dies {
                resume_unwind(Box::new(()));
            }
        }
    }

    fn is_cancelled(&self) -> bool {
        self.has_fired.load(Ordering::Relaxed)
    }
}

#[test]
fn a_rank_that_stops_or_dies_ends_the_others_and_the_job_resumes_to_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let (_, wanted) = succeed(&max_job(folder.path()), &[ROOMY; 3]);
    std::fs::remove_dir_all(folder.path().join("out")).unwrap();
    let job = Job { resume: true, force: false, ..max_job(folder.path()) };
    for (victim, words, dies, message) in [
        (0, "layers.1.mlp.up_proj", false, "rank 0 was stopped"),
        (2, "block 2:", true, "rank 2 has died"),
        (1, "distilled on 768", false, "cancelled"),
    ] {
        let outcomes = together(&job, 3, |job| {
            let words = if job.rank.index == victim { words } else { "never" };
            run_within(&job, PLENTY, ROOMY, &Trigger { words, dies, has_fired: AtomicBool::new(false) })
        });
        for (_, outcome) in (0..).zip(outcomes).filter(|(index, _)| *index != victim) {
            let error = outcome.unwrap().unwrap_err().to_string();
            // A rank that has saved a snapshot with the others may still hear of the stop first.
            assert!(
                error.contains(message) || error == format!("rank {victim} was stopped") && !dies,
                "{words}: {error}"
            );
        }
    }
    assert!(run(&job, PLENTY).unwrap_err().to_string().contains("another gpus"));
    assert!(succeed(&job, &[ROOMY; 3]).1 == wanted);
    assert!(succeed(&job, &[ROOMY; 3]).1 == wanted, "a finished job is found by all ranks");
}

#[test]
fn ranks_of_different_jobs_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = max_job(folder.path());
    for outcome in together(&job, 2, |job| run(&Job { seed: job.rank.index.into(), ..job }, PLENTY)) {
        let error = outcome.unwrap().unwrap_err().to_string();
        assert!(error.contains("the ranks differ"), "{error}");
    }
    (job.rank, job.tuning.optimizer) = (Rank::local(0, 2), Optimizer::Sgd);
    assert!(matches!(run(&job, PLENTY), Err(Error::Usage(_))));
}
