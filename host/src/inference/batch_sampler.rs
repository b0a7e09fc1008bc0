//! Samples many sequences at once at temperature 1. Tokens are drawn on the device, so no step waits for the host.

use tb_kernels::ops::{Convert, Sample};

use super::decoder::{Decoder, DecoderShape, Weights};
use crate::device::{Arena, Engine, View};
use crate::model::{KernelPolicy, Spec};
use crate::types::{DType, Matrix, Result};

/// The memory to sample a batch of sequences.
pub struct BatchSampler {
    decoder: Decoder,
    /// A row for each position, and a column for each sequence.
    tokens: Matrix,
    seeds: Matrix,
}

impl BatchSampler {
    /// Stands for a token that is still to be drawn.
    pub const OPEN: u32 = Sample::OPEN;

    /// Plans for up to so many sequences of this length.
    pub fn new(arena: &mut Arena, spec: &Spec, sequences: u64, seq_len: u64) -> Self {
        let shape = DecoderShape { sequences, seq_len, prefill: 1 };
        Self {
            decoder: Decoder::new(arena, spec, shape, KernelPolicy::BatchInvariant),
            tokens: arena.matrix(DType::U32, seq_len, sequences),
            seeds: arena.matrix(DType::U32, sequences, 1),
        }
    }

    /// The most sequences in a batch.
    pub fn batch(&self) -> usize {
        self.seeds.rows as usize
    }

    /// The tokens in a sequence.
    pub fn seq_len(&self) -> u64 {
        self.tokens.rows
    }

    /// Draws every [`Self::OPEN`] token of some sequences, none of which starts with one, and calls `stepped` after
    /// each position. A sequence depends only on its own prompt and seed.
    pub fn fill(
        &self,
        engine: &Engine,
        weights: Weights,
        sequences: &mut [Vec<u32>],
        seeds: &[u32],
        mut stepped: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (count, seq_len) = (sequences.len() as u64, self.seq_len());
        let tokens = self.tokens.reused(DType::U32, seq_len, count);
        let by_position: Vec<u32> =
            (0..seq_len as usize).flat_map(|position| sequences.iter().map(move |ids| ids[position])).collect();
        engine.upload(tokens, &by_position)?;
        engine.upload(self.seeds.top(count), seeds)?;
        let session = self.decoder.start(engine, weights, count)?;
        let at = |position: u64| tokens.rows_in(position..position + 1).reused(DType::U32, count, 1);
        for position in 1..seq_len {
            // The ids are copied as f32, which keeps every bit.
            let [source, out] = [at(position - 1), session.tokens()].map(|ids| ids.reused(DType::F32, 1, count));
            engine.run(Convert { source, out, reverse: false })?;
            engine.upload(session.positions(), &vec![position as u32 - 1; count as usize])?;
            session.step()?;
            engine.run(Sample {
                logits: session.logits(),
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
