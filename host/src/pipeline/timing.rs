//! Dense against packed weights, on the paths that `generate` takes.

use std::time::Instant;

use rayon::prelude::*;
use serde::Serialize;
use tb_kernels::ops::{Convert, Fill};

use super::continuation::likeliest;
use crate::device::{Arena, Engine, View};
use crate::model::{Decoder, Model, Network, Spec, Transfer};
use crate::types::{DType, Matrix, Progress, Result};

const ROUNDS: usize = 3;

/// Tokens a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Rates {
    /// With every weight.
    pub dense: f64,
    /// With packed 2:4 weights.
    pub sparse: f64,
    /// The second over the first.
    pub speed_up: f64,
}

/// How fast a batch is continued.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DecodingSpeed {
    /// Sequences.
    pub batch: u64,
    /// Of all of them together.
    #[serde(flatten)]
    pub rates: Rates,
}

/// The plan of the comparison. One model is on the device at a time.
pub struct Race {
    prefill: u64,
    /// The tokens before the first that is decoded, and the number of those.
    context: u64,
    steps: u64,
    transfer: Transfer,
    /// Dense, then packed: the weights, a decoder for the long prompt, and one for each batch.
    sides: [(Network, Vec<Decoder>); 2],
    copy: [Matrix; 2],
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

impl Race {
    pub fn new(arena: &mut Arena, spec: &Spec, [prefill, context, steps]: [u64; 3], batches: &[u64]) -> Self {
        let transfer = Transfer::new(arena);
        let sides = [false, true].map(|is_packed| {
            arena.phase(|arena| {
                let network = Network::packed(arena, spec, prefill.max(context), |_, _| is_packed);
                let shapes = [([1, prefill], prefill)]
                    .into_iter()
                    .chain(batches.iter().map(|&batch| ([batch, context + steps], context)));
                (
                    network,
                    shapes
                        .map(|(shape, prompt)| arena.phase(|arena| Decoder::for_prompts(arena, spec, shape, prompt)))
                        .collect(),
                )
            })
        });
        // No larger than the model, so that a cache helps both alike.
        let copy = arena.phase(|arena| {
            let count = (arena.peak() / 8).min(1 << 28);
            [(); 2].map(|()| arena.matrix(DType::F32, 1, count))
        });
        Self { prefill, context, steps, transfer, sides, copy }
    }

    /// Bytes read and written in a second.
    pub fn copy_rate(&self, engine: &Engine) -> Result<f64> {
        let [source, out] = self.copy;
        engine.run(Fill { out: source, value: 1.0 })?;
        let copies = || (0..8).try_for_each(|_| engine.run(Convert { source, out, reverse: false }));
        Ok(16.0 * source.bytes() as f64 / median_seconds(|| timed(engine, copies))?)
    }

    /// Gives the speed of the prefill, that of each batch, and the bytes of weights that each side reads for a token.
    pub fn run(
        &self,
        engine: &Engine,
        model: &Model,
        progress: &mut Progress,
    ) -> Result<(Rates, Vec<DecodingSpeed>, [u64; 2])> {
        let mut rates = [Vec::new(), Vec::new()];
        for ((network, decoders), rates) in self.sides.iter().zip(&mut rates) {
            network.load(engine, self.transfer, model)?;
            for (number, decoder) in decoders.iter().enumerate() {
                rates.push(self.rate(engine, (&model.spec, network), decoder, number == 0)?);
                progress.advance(1)?;
            }
        }
        let both = |number: usize| Rates {
            dense: rates[0][number],
            sparse: rates[1][number],
            speed_up: rates[1][number] / rates[0][number],
        };
        let batches = self.sides[0]
            .1
            .iter()
            .enumerate()
            .skip(1)
            .map(|(number, decoder)| DecodingSpeed { batch: decoder.batch(), rates: both(number) });
        Ok((both(0), batches.collect(), self.sides.each_ref().map(|(network, _)| network.weight_bytes())))
    }

    fn rate(&self, engine: &Engine, model: (&Spec, &Network), decoder: &Decoder, is_prefill: bool) -> Result<f64> {
        let (decoding, vocabulary, mut logits) =
            (decoder.start(engine, model, decoder.batch())?, model.0.vocabulary, Vec::new());
        let mut rng = fastrand::Rng::with_seed(0);
        let mut prompt = |tokens: u64| (0..tokens).map(|_| rng.u32(..vocabulary as u32)).collect::<Vec<_>>();
        if is_prefill {
            let prompt = prompt(self.prefill);
            return Ok(self.prefill as f64 / median_seconds(|| timed(engine, || decoding.read_prompt(0, &prompt)))?);
        }
        (0..decoder.batch()).try_for_each(|sequence| decoding.read_prompt(sequence, &prompt(self.context)))?;
        let mut step = |position: u64| {
            decoding.fetch_logits(&mut logits)?;
            let rows = logits.par_chunks(decoding.logits().stride as usize);
            decoding
                .append(&rows.map(|row| likeliest(&row[..vocabulary as usize])).collect::<Result<Vec<_>>>()?, position)
        };
        let seconds =
            median_seconds(|| timed(engine, || (self.context..self.context + self.steps).try_for_each(&mut step)))?;
        Ok((self.steps * decoder.batch()) as f64 / seconds)
    }
}
