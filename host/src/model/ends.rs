//! The weights at the two ends of a model: from tokens to the residual stream, and from there to logits.

use tb_kernels::ops::{Embed, EmbedBackward, RmsNorm, Update};

use super::{Model, Spec, Transfer};
use crate::device::{Arena, Engine, View, product};
use crate::types::{DType, Matrix, Result};

/// The embedding table, and room for token ids.
#[derive(Clone, Copy)]
pub struct Embedder {
    /// vocabulary x width, bf16.
    pub table: Matrix,
    tokens: Matrix,
    firsts: Matrix,
}

impl Embedder {
    /// Plans for up to so many tokens at once.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let table = arena.matrix(DType::Bf16, spec.vocabulary, spec.width);
        Self::with_table(arena, table, tokens)
    }

    pub(super) fn with_table(arena: &mut Arena, table: Matrix, tokens: u64) -> Self {
        Self { table, tokens: arena.matrix(DType::U32, tokens, 1), firsts: arena.matrix(DType::U32, table.rows, 1) }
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

    /// Adds the gradient of the residual stream that `tokens` started to that of the table.
    pub fn backward(&self, engine: &Engine, tokens: &[u32], d_out: Matrix, d_table: Matrix) -> Result<()> {
        let (mut firsts, mut nexts) = (vec![u32::MAX; self.table.rows as usize], vec![0; tokens.len()]);
        for (row, &token) in tokens.iter().enumerate().rev() {
            nexts[row] = std::mem::replace(&mut firsts[token as usize], row as u32);
        }
        engine.upload(self.firsts, &firsts)?;
        engine.upload(self.tokens.top(d_out.rows), &nexts)?;
        engine.run(EmbedBackward { d_out, firsts: self.firsts, nexts: self.tokens.top(d_out.rows), d_table })
    }
}

/// The last norm and the output matrix.
#[derive(Clone, Copy)]
pub struct Head {
    /// 1 x width, f32.
    pub gain: Matrix,
    /// vocabulary x width, bf16.
    pub weights: Matrix,
    epsilon: f32,
}

impl Head {
    /// Plans one.
    pub fn new(arena: &mut Arena, spec: &Spec) -> Self {
        let weights = arena.matrix(DType::Bf16, spec.vocabulary, spec.width);
        Self { gain: arena.matrix(DType::F32, 1, spec.width), weights, epsilon: spec.norm_epsilon }
    }

    /// Loads its weights.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model) -> Result<()> {
        transfer.load(engine, model.checkpoint, Spec::FINAL_GAIN, self.gain)?;
        transfer.load(engine, model.checkpoint, model.spec.head, self.weights)
    }

    pub(super) fn norm(&self, input: Matrix, out: Matrix) -> RmsNorm {
        RmsNorm { input, gain: self.gain, out, unit: Matrix::ABSENT, scales: Matrix::ABSENT, epsilon: self.epsilon }
    }

    pub(super) fn logits(&self, engine: &Engine, normed: Matrix, logits: Matrix) -> Result<()> {
        engine.run(product(logits, Update::Assign, normed, self.weights.transposed()))
    }

    /// A place for values over the vocabulary, with rows on 16 bytes whatever its size.
    pub(super) fn plan_logits(arena: &mut Arena, spec: &Spec, dtype: DType, tokens: u64) -> Matrix {
        arena.matrix(dtype, tokens, spec.vocabulary.next_multiple_of(8)).cols_in(0..spec.vocabulary)
    }
}
