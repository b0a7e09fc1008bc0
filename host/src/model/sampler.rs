//! Writing many sequences at once at temperature 1, without a word from the device until all are done.

use tb_kernels::ops::{Convert, Sample};

use super::{Decoder, Network, Spec};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// Room to write a batch of sequences.
pub struct Sampler {
    decoder: Decoder,
    /// A row for each position.
    tokens: Matrix,
    seeds: Matrix,
}

impl Sampler {
    /// A token that is still to be drawn.
    pub const OPEN: u32 = Sample::OPEN;

    /// Plans for up to so many sequences of this length.
    pub fn new(arena: &mut Arena, spec: &Spec, sequences: u64, length: u64) -> Self {
        Self {
            decoder: Decoder::new(arena, spec, sequences, length),
            tokens: arena.matrix(DType::U32, length, sequences),
            seeds: arena.matrix(DType::U32, sequences, 1),
        }
    }

    /// The most sequences.
    pub fn batch(&self) -> usize {
        self.seeds.rows as usize
    }

    /// Draws every [`Self::OPEN`] token of some sequences, none of which opens with one, and calls `stepped` after
    /// each position. A sequence depends only on its own prompt and seed.
    pub fn fill(
        &self,
        engine: &Engine,
        model: (&Spec, &Network),
        sequences: &mut [Vec<u32>],
        seeds: &[u32],
        mut stepped: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (count, length) = (sequences.len() as u64, self.tokens.rows);
        let tokens = self.tokens.reused(DType::U32, length, count);
        let by_position: Vec<u32> =
            (0..length as usize).flat_map(|position| sequences.iter().map(move |ids| ids[position])).collect();
        engine.upload(tokens, &by_position)?;
        engine.upload(self.seeds.top(count), seeds)?;
        let decoding = self.decoder.start(engine, model, count)?;
        let ([newest, positions], at) =
            (decoding.news(), |position: u64| tokens.rows_in(position..position + 1).reused(DType::U32, count, 1));
        for position in 1..length {
            // A copy of f32 keeps every bit.
            let [source, out] = [at(position - 1), newest].map(|ids| ids.reused(DType::F32, 1, count));
            engine.run(Convert { source, out, reverse: false })?;
            engine.upload(positions, &vec![position as u32 - 1; count as usize])?;
            decoding.step()?;
            engine.run(Sample {
                logits: decoding.logits(),
                seeds: self.seeds.top(count),
                tokens: at(position),
                position: position as u32,
            })?;
            stepped()?;
        }
        for (index, token) in engine.fetch(tokens)?.into_iter().enumerate() {
            sequences[index % count as usize][index / count as usize] = token;
        }
        Ok(())
    }
}
