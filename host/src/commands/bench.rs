//! How fast a model is in each format of weights, on this machine.

use std::path::PathBuf;

use serde::Serialize;

use super::pool::in_pool;
use super::{devices, loading};
use crate::device::{Arena, DeviceInfo};
use crate::evaluation::require_finite;
use crate::formats::Checkpoint;
use crate::inference::{Throughput, ThroughputBench, Workload};
use crate::model::{DecodingFormats, Model, PAGE, Spec, WeightFormat, holds};
use crate::types::{DeviceChoice, Error, Grid, Level, Observer, Progress, Result, WeightType, require};

/// A model to time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchJob {
    /// As for [`Job::model`](crate::Job::model). For the timing, layers are pruned by magnitude or rounded.
    pub model: PathBuf,
    /// The types to time beside dense and 2:4 weights; by default int8, fp8, int4 and iq4.
    pub weights: Vec<WeightType>,
    /// The numbers of sequences to decode at once; by default 1, 4, 16 and 64 on a GPU, and 1 and 4 on a CPU.
    pub batches: Vec<u64>,
    /// Tokens in the prompt that is timed; by default 2048 on a GPU and 512 on a CPU, as far as the context allows.
    pub prefill_tokens: Option<u64>,
    /// Tokens of each sequence before the timed ones, rounded down to a multiple of 64; by default 128.
    pub context_tokens: Option<u64>,
    /// Where the arithmetic runs.
    pub device: DeviceChoice,
}

impl BenchJob {
    /// The usual cases, on the best device.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            weights: Vec::new(),
            batches: Vec::new(),
            prefill_tokens: None,
            context_tokens: None,
            device: DeviceChoice::Auto,
        }
    }
}

/// Tokens a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Rates {
    /// With dense weights.
    pub dense: f64,
    /// With packed 2:4 weights.
    pub sparse: f64,
    /// The sparse rate over the dense one.
    pub speed_up: f64,
}

impl Rates {
    fn new(dense: f64, sparse: f64) -> Self {
        Self { dense, sparse, speed_up: sparse / dense }
    }
}

/// How fast a batch is continued, dense and 2:4.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DecodingSpeed {
    /// The sequences that are decoded at once.
    pub batch: u64,
    /// The tokens a second of all sequences together.
    #[serde(flatten)]
    pub rates: Rates,
}

/// How fast a batch is continued in one format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct BatchSpeed {
    /// The sequences that are decoded at once.
    pub batch: u64,
    /// Of all sequences together.
    pub tokens_per_second: f64,
    /// The bytes of weights that its steps read in a second, over those that a plain copy reads and writes. Of a
    /// mixture, a step counts as reading the experts that even routing would give it.
    pub share_of_copy: f64,
}

/// How fast the model is in one format.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FormatSpeed {
    /// `dense`, `2:4`, a type of weights, on a GPU also after `2:4 `, or `stored` for a quantized model as `generate` runs it.
    pub format: String,
    /// The bytes of the weights that a token is multiplied with; for a mixture, those of all experts.
    pub weight_bytes: u64,
    /// The tokens a second of reading the prompt.
    pub prefill_tokens_per_second: f64,
    /// The speed of decoding at each batch size.
    pub decoding: Vec<BatchSpeed>,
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
    /// Every format that was timed, starting with the dense and the 2:4 one.
    pub formats: Vec<FormatSpeed>,
}

/// The formats to time, by their names. All but `stored` have a dense LM head.
fn formats(
    job: &BenchJob,
    spec: &Spec,
    checkpoint: &Checkpoint,
    device: &DeviceInfo,
) -> Vec<(String, DecodingFormats)> {
    use WeightType::*;
    let mut all = Vec::from(
        [("dense", WeightFormat::Dense), ("2:4", WeightFormat::Sparse24)]
            .map(|(name, format)| (name.to_owned(), DecodingFormats::chosen(spec, |_| format))),
    );
    for &weights in if job.weights.is_empty() { &[Int8, Fp8, Int4, Iq4][..] } else { &job.weights } {
        let usual =
            |format: fn(Grid) -> _| DecodingFormats::chosen(spec, |own| format(Grid::usual(weights, own.inputs)));
        all.push((weights.to_string(), usual(WeightFormat::Quantized)));
        if device.is_gpu && weights != Iq4 {
            all.push((format!("2:4 {weights}"), usual(WeightFormat::SparseQuantized)));
        }
    }
    if checkpoint.tensors().iter().any(|tensor| tensor.grid().is_some()) {
        all.push(("stored".to_owned(), DecodingFormats::smallest(spec, checkpoint, device)));
    }
    all
}

fn format_speed(format: String, found: &Throughput, batches: &[u64], copy_bytes_per_second: f64) -> FormatSpeed {
    let Throughput { prefill, weight_bytes, .. } = *found;
    let speed = |((&batch, &tokens_per_second), bytes): ((&u64, &f64), &f64)| {
        let share_of_copy = tokens_per_second / batch as f64 * bytes / copy_bytes_per_second;
        BatchSpeed { batch, tokens_per_second, share_of_copy }
    };
    let decoding = batches.iter().zip(&found.decoding).zip(&found.bytes_read).map(speed).collect();
    FormatSpeed { format, weight_bytes, prefill_tokens_per_second: prefill, decoding }
}

/// Times a model with dense, 2:4 and quantized weights.
pub fn bench(job: &BenchJob, observer: &dyn Observer) -> Result<Benchmark> {
    require(&[(job.batches.iter().all(|batch| (1..=4096).contains(batch)), "--batch must be from 1 to 4096")])?;
    in_pool(|| {
        let checkpoint = loading::open(&job.model, observer)?;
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
        let [usual_context, steps] = [128, 32].map(|tokens| spec.context_length.div_ceil(2).min(tokens));
        let context_tokens = job.context_tokens.unwrap_or(usual_context) / PAGE as u64 * PAGE as u64;
        require(&[(
            context_tokens <= spec.context_length - steps,
            "--context must leave 32 tokens of the model's context",
        )])?;

        let mut arena = Arena::default();
        let workload = Workload { prefill: prefill_tokens, context: context_tokens, steps, batches };
        let (names, formats): (Vec<_>, Vec<_>) = formats(job, spec, &checkpoint, engine.info()).into_iter().unzip();
        let bench = ThroughputBench::new(&mut arena, spec, workload, &formats);
        loading::reserve(&mut engine, &arena, "it is timed dense too, so lower --batch, --context or --prefill")?;
        let mut progress = Progress::start(observer, "timing", (formats.len() * (1 + batches.len())) as u64);
        let copy_bytes_per_second = bench.copy_rate(&engine)?;
        let found = bench.run(&engine, &checkpoint, &mut progress)?;
        let (dense, sparse) = (&found[0], &found[1]);
        let rates = dense.decoding.iter().zip(&sparse.decoding).map(|(&dense, &sparse)| Rates::new(dense, sparse));
        let speed = |(name, found)| format_speed(name, found, batches, copy_bytes_per_second);
        Ok(Benchmark {
            device_name: engine.info().name.clone(),
            copy_bytes_per_second,
            dense_bytes: dense.weight_bytes,
            sparse_bytes: sparse.weight_bytes,
            prefill_tokens,
            prefill: Rates::new(dense.prefill, sparse.prefill),
            context_tokens,
            decoding: batches.iter().zip(rates).map(|(&batch, rates)| DecodingSpeed { batch, rates }).collect(),
            formats: names.into_iter().zip(&found).map(speed).collect(),
        })
    })
}
