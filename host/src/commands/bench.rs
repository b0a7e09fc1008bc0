//! How much faster packed weights are on this machine.

use std::path::PathBuf;

use serde::Serialize;

use super::devices;
use super::pool::in_pool;
use crate::device::Arena;
use crate::evaluation::require_finite;
use crate::formats::{Checkpoint, Source};
use crate::inference::{DecodingSpeed, Rates, Throughput, ThroughputBench, Workload};
use crate::model::{Model, WeightFormat, holds};
use crate::types::{DeviceChoice, Error, Level, Observer, Progress, Result, human_bytes, require};

/// A model to time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchJob {
    /// As for [`Job::model`](crate::Job::model). Layers that are not 2:4 are pruned by magnitude for the timing.
    pub model: PathBuf,
    /// The numbers of sequences to decode at once; by default 1, 4, 16 and 64 on a GPU, and 1 and 4 on a CPU.
    pub batches: Vec<u64>,
    /// Tokens in the prompt that is timed; by default 2048 on a GPU and 512 on a CPU, as far as the context allows.
    pub prefill_tokens: Option<u64>,
    /// Where the arithmetic runs.
    pub device: DeviceChoice,
}

impl BenchJob {
    /// The usual cases, on the best device.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), batches: Vec::new(), prefill_tokens: None, device: DeviceChoice::Auto }
    }
}

/// What was measured. Each figure is the median of three rounds.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Benchmark {
    /// The card and its kernels, or the CPU's instruction set and threads.
    pub device_name: String,
    /// Bytes that a plain copy reads and writes in a second.
    pub copy_bytes_per_second: f64,
    /// The bytes of the weights that a token is multiplied with; for a mixture, those of all experts.
    pub dense_bytes: u64,
    /// The bytes of those weights when they are packed.
    pub sparse_bytes: u64,
    /// The length of the prompt.
    pub prefill_tokens: u64,
    /// The speed of reading that prompt.
    pub prefill: Rates,
    /// Tokens of each sequence before the timed ones.
    pub context_tokens: u64,
    /// The speed of decoding, with the choice of each token.
    pub decoding: Vec<DecodingSpeed>,
}

/// Times a model with dense and with packed weights.
pub fn bench(job: &BenchJob, observer: &dyn Observer) -> Result<Benchmark> {
    require(&[(job.batches.iter().all(|batch| (1..=4096).contains(batch)), "--batch must be from 1 to 4096")])?;
    in_pool(|| {
        let checkpoint = Checkpoint::open(&Source::find(&job.model, observer)?.path)?;
        let (model, mut engine) = (Model::new(&checkpoint)?, devices::open(job.device, observer)?);
        let (spec, is_gpu) = (&model.spec, engine.info().is_gpu);
        require_finite(&checkpoint)?;
        if !spec.projections().any(|projection| WeightFormat::Sparse24.supports(projection.inputs)) {
            return Err(Error::Model(
                "the sparse products need layers whose inputs 64 divides, and this model has none".into(),
            ));
        }
        if !spec.projections().all(|projection| holds(WeightFormat::Sparse24, projection, &checkpoint)) {
            observer
                .say(Level::Warn, "not all layers are 2:4; the sparse figures are those of a model whose layers are");
        }
        let (usual_prefill, usual_batches): (u64, &[u64]) =
            if is_gpu { (2048, &[1, 4, 16, 64]) } else { (512, &[1, 4]) };
        let prefill_tokens = job.prefill_tokens.unwrap_or(usual_prefill.min(spec.context_length));
        require(&[(
            (1..=spec.context_length).contains(&prefill_tokens),
            "--prefill must be from 1 to the model's context",
        )])?;
        let batches = if job.batches.is_empty() { usual_batches } else { &job.batches };
        let [context_tokens, steps] = [128, 32].map(|tokens| spec.context_length.div_ceil(2).min(tokens));

        let mut arena = Arena::default();
        let workload = Workload { prefill: prefill_tokens, context: context_tokens, steps, batches };
        let bench = ThroughputBench::new(&mut arena, spec, workload);
        if arena.peak() > engine.room() {
            let [needed, room] = [arena.peak(), engine.room()].map(human_bytes);
            return Err(Error::Device(format!(
                "the dense model and its KV cache need {needed}, but {room} is free; lower --batch or --prefill"
            )));
        }
        engine.reserve(&arena)?;
        let mut progress = Progress::start(observer, "timing", 2 * (1 + batches.len() as u64));
        let copy_bytes_per_second = bench.copy_rate(&engine)?;
        let Throughput { prefill, decoding, dense_bytes, sparse_bytes } =
            bench.run(&engine, &checkpoint, &mut progress)?;
        let device_name = engine.info().name.clone();
        Ok(Benchmark {
            device_name,
            copy_bytes_per_second,
            dense_bytes,
            sparse_bytes,
            prefill_tokens,
            prefill,
            context_tokens,
            decoding,
        })
    })
}
