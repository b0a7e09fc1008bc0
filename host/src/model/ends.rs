//! The two ends of a model: from tokens to the residual stream, and from there to losses.

use tb_kernels::ops::{CrossEntropy, Embed, RmsNorm, Update};

use super::{Model, Spec, Transfer};
use crate::device::{Arena, Engine, View, product};
use crate::types::{DType, Matrix, Result};

/// The embedding table, and room for token ids.
#[derive(Clone, Copy)]
pub struct Embedder {
    table: Matrix,
    tokens: Matrix,
}

impl Embedder {
    /// Plans for up to so many tokens at once.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        Self {
            table: arena.matrix(DType::Bf16, spec.vocabulary, spec.width),
            tokens: arena.matrix(DType::U32, tokens, 1),
        }
    }

    /// Loads the table.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model) -> Result<()> {
        transfer.load(engine, model.checkpoint, model.spec.embedding, self.table)
    }

    /// Starts a residual stream.
    pub fn embed(&self, engine: &Engine, tokens: &[u32], residual: Matrix) -> Result<()> {
        let ids = self.tokens.top(residual.rows);
        engine.upload(ids, tokens)?;
        engine.run(Embed { table: self.table, tokens: ids, out: residual })
    }
}

/// Logits are made a slice of tokens at a time, within this size.
const LOGIT_BYTES: u64 = 512 << 20;

/// The last norm and the output matrix, with room to score tokens.
#[derive(Clone, Copy)]
pub struct Head {
    gain: Matrix,
    weights: Matrix,
    epsilon: f32,
    normed: Matrix,
    logits: Matrix,
    targets: Matrix,
    losses: Matrix,
}

impl Head {
    /// A target that costs nothing, for the last token of a window.
    pub const NO_TARGET: u32 = u32::MAX;

    /// Plans for up to so many tokens at once.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let slice = tokens.min((LOGIT_BYTES / 4 / spec.vocabulary / 256).max(1) * 256);
        Self {
            gain: arena.matrix(DType::F32, 1, spec.width),
            weights: arena.matrix(DType::Bf16, spec.vocabulary, spec.width),
            epsilon: spec.norm_epsilon,
            normed: arena.matrix(DType::Bf16, slice, spec.width),
            logits: arena.matrix(DType::F32, slice, spec.vocabulary),
            targets: arena.matrix(DType::U32, tokens, 1),
            losses: arena.matrix(DType::F32, tokens, 1),
        }
    }

    /// Loads its weights.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model) -> Result<()> {
        transfer.load(engine, model.checkpoint, Spec::FINAL_GAIN, self.gain)?;
        transfer.load(engine, model.checkpoint, model.spec.head, self.weights)
    }

    /// The token that follows each one within its window.
    pub fn targets(tokens: &[u32], window: u64) -> Vec<u32> {
        tokens.chunks(window as usize).flat_map(|window| window[1..].iter().copied().chain([Self::NO_TARGET])).collect()
    }

    /// The sum of the targets' negative log-likelihoods, given the last block's output.
    pub fn loss(&self, engine: &Engine, residual: Matrix, targets: &[u32]) -> Result<f64> {
        engine.upload(self.targets.top(residual.rows), targets)?;
        for top in (0..residual.rows).step_by(self.logits.rows as usize) {
            let rows = top..residual.rows.min(top + self.logits.rows);
            let [input, targets, losses] = [residual, self.targets, self.losses].map(|all| all.rows_in(rows.clone()));
            let (normed, logits) = (self.normed.top(input.rows), self.logits.top(input.rows));
            engine.run(RmsNorm { input, gain: self.gain, out: normed, epsilon: self.epsilon })?;
            engine.run(product(logits, Update::Assign, normed, self.weights.transposed()))?;
            engine.run(CrossEntropy { logits, targets, losses })?;
        }
        Ok(engine.fetch::<f32>(self.losses.top(residual.rows))?.into_iter().map(f64::from).sum())
    }
}
