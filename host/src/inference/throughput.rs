//! Times prefill and decoding in some formats of weights, on the engine that `generate` and `serve` use.

use std::time::Instant;

use tb_kernels::ops::{Convert, Fill};

use super::decoder::{Decoder, DecoderShape, Weights};
use super::request::Request;
use super::runner::Runner;
use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::model::{DecodingFormats, KernelPolicy, Network, Spec, Transfer};
use crate::types::{DType, Matrix, Progress, Result};

const ROUNDS: usize = 3;

/// What is timed.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    /// The tokens of the prompt whose prefill is timed.
    pub prefill: u64,
    /// The tokens of each sequence before the decode steps that are timed; whole pages.
    pub context: u64,
    /// The number of those steps.
    pub steps: u64,
    /// The batch sizes that decoding is timed at.
    pub batches: &'a [u64],
}

/// What was measured of one format.
pub struct Throughput {
    /// The tokens a second of the prefill.
    pub prefill: f64,
    /// The tokens a second of all sequences together, at each batch size.
    pub decoding: Vec<f64>,
    /// The bytes of the weights that a token is multiplied by.
    pub weight_bytes: u64,
    /// Those that a step reads, for each size of batch.
    pub bytes_read: Vec<f64>,
}

/// The memory of the benchmark. One format of the model is on the device at a time.
pub struct ThroughputBench<'a> {
    workload: Workload<'a>,
    transfer: Transfer,
    variants: Vec<Variant>,
    copy: [Matrix; 2],
}

/// The model in one weight format.
struct Variant {
    network: Network,
    prefill: Decoder,
    batches: Vec<Decoder>,
}

fn median_seconds(mut work: impl FnMut() -> Result<f64>) -> Result<f64> {
    // The first round loads the kernels.
    work()?;
    let mut seconds = (0..ROUNDS).map(|_| work()).collect::<Result<Vec<_>>>()?;
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[ROUNDS / 2])
}

fn timed(engine: &Engine, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    engine.synchronize()?;
    let start = Instant::now();
    work().and_then(|()| engine.synchronize()).map(|()| start.elapsed().as_secs_f64())
}

impl<'a> ThroughputBench<'a> {
    /// Plans for a model's spec, in each of some formats.
    pub fn new(arena: &mut Arena, spec: &Spec, workload: Workload<'a>, formats: &[DecodingFormats]) -> Self {
        let (transfer, Workload { prefill, context, steps, batches }) = (Transfer::new(arena), workload);
        let variant = |formats| {
            arena.phase(|arena| {
                let network = Network::for_decoding(arena, spec, formats);
                let mut decoder = |sequences, seq_len, prefill| {
                    let shape = DecoderShape::new(sequences, seq_len, prefill);
                    arena.phase(|arena| Decoder::new(arena, spec, shape, KernelPolicy::LowLatency))
                };
                Variant {
                    network,
                    prefill: decoder(1, prefill, prefill),
                    batches: batches
                        .iter()
                        .map(|&batch| decoder(batch, context + steps, context.min(prefill)))
                        .collect(),
                }
            })
        };
        let variants = formats.iter().map(variant).collect();
        // The copy is no larger than the model, so that a cache helps both alike.
        let copy = arena.phase(|arena| {
            let count = (arena.peak() / 8).min(1 << 28);
            [(); 2].map(|()| arena.matrix(DType::F32, 1, count))
        });
        Self { workload, transfer, variants, copy }
    }

    /// The bytes that a plain copy reads and writes in a second.
    pub fn copy_rate(&self, engine: &Engine) -> Result<f64> {
        let [source, out] = self.copy;
        engine.run(Fill { out: source, value: 1.0 })?;
        let copies = || (0..8).try_for_each(|_| engine.run(Convert { source, out, reverse: false }));
        Ok(16.0 * source.bytes() as f64 / median_seconds(|| timed(engine, copies))?)
    }

    /// Times each format. `progress` counts one step for each rate.
    pub fn run(&self, engine: &Engine, checkpoint: &Checkpoint, progress: &mut Progress) -> Result<Vec<Throughput>> {
        self.variants.iter().map(|variant| self.time(engine, variant, checkpoint, progress)).collect()
    }

    fn time(
        &self,
        engine: &Engine,
        Variant { network, prefill, batches }: &Variant,
        checkpoint: &Checkpoint,
        progress: &mut Progress,
    ) -> Result<Throughput> {
        network.load(engine, self.transfer, checkpoint)?;
        let (mut runner, tokens) = (Runner::new(engine, prefill, Weights::Resident(network))?, self.workload.prefill);
        // Each round has a prompt of its own, or it would find that in the cache.
        let mut rng = fastrand::Rng::with_seed(0);
        let read = || timed(engine, || run(&mut runner, &[random_prompt(&mut rng, &network.spec, tokens)], 1));
        let prefill_rate = tokens as f64 / median_seconds(read)?;
        progress.advance(1)?;
        let decode_rate =
            |decoder| self.decode_rate(engine, network, decoder).and_then(|rate| progress.advance(1).map(|()| rate));
        let decoding = batches.iter().map(decode_rate).collect::<Result<_>>()?;
        let bytes_read = self.workload.batches.iter().map(|&batch| network.bytes_read(batch)).collect();
        Ok(Throughput { prefill: prefill_rate, decoding, bytes_read, weight_bytes: network.weight_bytes() })
    }

    fn decode_rate(&self, engine: &Engine, network: &Network, decoder: &Decoder) -> Result<f64> {
        let (mut runner, Workload { context, steps, .. }) =
            (Runner::new(engine, decoder, Weights::Resident(network))?, self.workload);
        let mut rng = fastrand::Rng::with_seed(0);
        let prompts =
            Vec::from_iter((0..decoder.shape.sequences).map(|_| random_prompt(&mut rng, &network.spec, context + 1)));
        // The first round is not counted. It leaves the contexts in the cache, so that the others only decode.
        let seconds = median_seconds(|| {
            prompts.iter().try_for_each(|prompt| runner.submit(Request::new(prompt.clone(), steps as usize), ()))?;
            // A recurrent model reads them again, which is not timed.
            let mut tokens = 0;
            while network.spec.has_state() && runner.is_reading() {
                runner.step(|(), token| token.map(|_| tokens += 1))?;
            }
            let all = (steps * decoder.shape.sequences) as f64;
            Ok(timed(engine, || runner.finish(|(), token| token.map(drop)))? * all / (all - f64::from(tokens)).max(1.0))
        })?;
        Ok((steps * decoder.shape.sequences) as f64 / seconds)
    }
}

/// Gives each prompt so many of its likeliest tokens.
fn run(runner: &mut Runner<()>, prompts: &[Vec<u32>], tokens: u64) -> Result<()> {
    prompts.iter().try_for_each(|prompt| runner.submit(Request::new(prompt.clone(), tokens as usize), ()))?;
    runner.finish(|(), token| token.map(drop))
}

fn random_prompt(rng: &mut fastrand::Rng, spec: &Spec, tokens: u64) -> Vec<u32> {
    (0..tokens).map(|_| rng.u32(..spec.vocab_size as u32)).collect()
}
