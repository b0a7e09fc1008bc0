//! Writing text: many sequences at once, a token at a time, over a cache of keys and values.

use tb_kernels::ops::{Attention, AttentionDecode, Convert, Embed, Rope, Sample};

use super::{Activations, Angles, Block, Head, Network, Pass, Site, Spec};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// Room to continue a batch of sequences.
pub struct Decoder {
    angles: Angles,
    activations: Activations,
    /// For each block, a row for each position of each sequence: its keys, then its values.
    caches: Vec<Matrix>,
    residual: Matrix,
    logits: Matrix,
    /// A row for each position.
    tokens: Matrix,
    seeds: Matrix,
}

impl Decoder {
    /// A token that is still to be drawn.
    pub const OPEN: u32 = Sample::OPEN;

    /// Plans for up to so many sequences of this length.
    pub fn new(arena: &mut Arena, spec: &Spec, sequences: u64, length: u64) -> Self {
        Self {
            angles: Angles::new(arena, spec, length),
            activations: Activations::new(arena, spec, sequences),
            caches: (0..spec.blocks)
                .map(|_| arena.matrix(DType::Bf16, sequences * length, 2 * spec.attention_widths().1))
                .collect(),
            residual: arena.matrix(DType::F32, sequences, spec.width),
            logits: Head::plan_logits(arena, spec, DType::F32, sequences),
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
        (spec, network): (&Spec, &Network),
        sequences: &mut [Vec<u32>],
        seeds: &[u32],
        mut stepped: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (count, length) = (sequences.len() as u64, self.tokens.rows);
        let (tokens, residual, logits) =
            (self.tokens.reused(DType::U32, length, count), self.residual.top(count), self.logits.top(count));
        let by_position: Vec<u32> =
            (0..length as usize).flat_map(|position| sequences.iter().map(move |ids| ids[position])).collect();
        engine.upload(tokens, &by_position)?;
        engine.upload(self.seeds.top(count), seeds)?;
        let pass = Pass::new(engine, spec, self.angles, self.activations)?;
        let at = |position: u64| tokens.rows_in(position..position + 1).reused(DType::U32, count, 1);
        for position in 1..length {
            engine.run(Embed { table: network.embedder.table, tokens: at(position - 1), out: residual })?;
            for (block, cache) in network.blocks.iter().zip(&self.caches) {
                self.step(&pass, block, cache.top(count * length), residual, position - 1)?;
            }
            let normed = self.activations.inputs[0].top(count);
            engine.run(network.head.norm(residual, normed))?;
            network.head.logits(engine, normed, logits)?;
            engine.run(Sample {
                logits,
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

    fn step(&self, pass: &Pass, block: &Block, cache: Matrix, residual: Matrix, position: u64) -> Result<()> {
        let (engine, count, capacity) = (pass.engine, residual.rows, self.tokens.rows);
        let projected = pass.project(block, 0, pass.normalize(block, 0, residual)?)?;
        engine.run(Rope { angles: self.angles.0.rows_in(position..position + 1), ..pass.rope(projected) })?;
        let Attention { queries, out, head_width, scale, .. } =
            pass.attention(projected, self.activations.inputs[1].top(count));
        let slots = cache
            .reused(DType::Bf16, count, capacity * cache.cols)
            .cols_in(position * cache.cols..(position + 1) * cache.cols);
        engine.run(Convert { source: projected.cols_in(queries.cols..projected.cols), out: slots, reverse: false })?;
        let [keys, values] = [0, 1].map(|half| cache.cols_in(half * cache.cols / 2..(half + 1) * cache.cols / 2));
        let (capacity, length) = (capacity as u32, position as u32 + 1);
        engine.run(AttentionDecode { queries, keys, values, out, capacity, length, head_width, scale })?;
        pass.add_output(block, Site::AttentionOut, out, residual)?;
        pass.close_half(block, Site::MlpOut, residual)
    }
}
