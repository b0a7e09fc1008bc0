//! The weights at the two ends of a model: from tokens to the residual stream, and from there to logits.

use tb_kernels::ops::{EmbedBackward, GatherRows, Linear, SoftCap};

use super::{Model, NormWeights, Spec, Transfer};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// The embedding tables, and room for token ids.
#[derive(Clone, Copy)]
pub struct Embedder {
    /// vocabulary x width, bf16.
    pub table: Matrix,
    /// Optional: of learned positions, f32, with so many rows before position 0.
    pub(super) places: Matrix,
    skipped: u64,
    scale: f32,
    tokens: Matrix,
    positions: Matrix,
    firsts: Matrix,
}

impl Embedder {
    /// Plans for up to so many tokens at once.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let table = arena.matrix(DType::Bf16, spec.vocabulary, spec.width);
        Self::with_table(arena, spec, table, tokens)
    }

    pub(super) fn with_table(arena: &mut Arena, spec: &Spec, table: Matrix, tokens: u64) -> Self {
        let places = spec.places().map_or(Matrix::ABSENT, |(_, rows)| arena.matrix(DType::F32, rows, spec.width));
        Self {
            table,
            places,
            skipped: spec.family.places.map_or(0, |(_, skipped)| skipped),
            scale: if spec.family.is_gemma { (spec.width as f32).sqrt() } else { 1.0 },
            tokens: arena.matrix(DType::U32, tokens, 1),
            positions: arena.optional(places.is_present(), DType::U32, tokens, 1),
            firsts: arena.matrix(DType::U32, table.rows, 1),
        }
    }

    pub(super) fn tensors(&self, spec: &Spec) -> Vec<(String, Matrix)> {
        [(spec.embedding.clone(), self.table)]
            .into_iter()
            .chain(spec.places().map(|(name, _)| (name, self.places)))
            .collect()
    }

    /// Loads the tables.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model) -> Result<()> {
        transfer.load_all(engine, model.checkpoint, &self.tensors(&model.spec))
    }

    /// Starts a residual stream of whole windows.
    pub fn embed(&self, engine: &Engine, tokens: &[u32], window: u64, residual: Matrix) -> Result<()> {
        let [ids, positions] = [self.tokens, self.positions].map(|all| all.top(residual.rows));
        engine.upload(ids, tokens)?;
        if positions.is_present() {
            engine.upload(positions, &(0..residual.rows).map(|row| (row % window) as u32).collect::<Vec<_>>())?;
        }
        self.look_up(engine, [ids, positions], residual)
    }

    pub(super) fn look_up(&self, engine: &Engine, [ids, positions]: [Matrix; 2], out: Matrix) -> Result<()> {
        let tokens = GatherRows {
            table: self.table,
            picks: ids,
            weights: Matrix::ABSENT,
            out,
            scale: self.scale,
            accumulate: false,
        };
        engine.run(tokens)?;
        if !self.places.is_present() {
            return Ok(());
        }
        let table = self.places.rows_in(self.skipped..self.places.rows);
        engine.run(GatherRows { table, picks: positions, scale: 1.0, accumulate: true, ..tokens })
    }

    /// Adds the gradient of the residual stream that `tokens` started to that of the table, but for any scale.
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
    /// That norm.
    pub norm: NormWeights,
    /// vocabulary x width, bf16.
    pub weights: Matrix,
}

impl Head {
    /// Plans one.
    pub fn new(arena: &mut Arena, spec: &Spec) -> Self {
        Self {
            weights: arena.matrix(DType::Bf16, spec.vocabulary, spec.width),
            norm: NormWeights::new(arena, spec, true, spec.width),
        }
    }

    pub(super) fn tensors(&self, spec: &Spec) -> Vec<(String, Matrix)> {
        [(spec.head.clone(), self.weights)].into_iter().chain(self.norm.tensors(spec.final_gain())).collect()
    }

    /// Loads its weights.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model) -> Result<()> {
        transfer.load_all(engine, model.checkpoint, &self.tensors(&model.spec))
    }

    /// The product that gives the logits, and the bound that must follow it if the model has one.
    pub(super) fn logits(&self, spec: &Spec, input: Matrix, out: Matrix) -> (Linear, Option<SoftCap>) {
        let cap =
            (spec.logit_cap != 0.0).then_some(SoftCap { logits: out, gradient: Matrix::ABSENT, cap: spec.logit_cap });
        (Linear { input, weights: self.weights, indices: Matrix::ABSENT, out, accumulate: false }, cap)
    }

    /// A place for values over the vocabulary, with rows on 16 bytes whatever its size.
    pub(super) fn plan_logits(arena: &mut Arena, spec: &Spec, dtype: DType, tokens: u64) -> Matrix {
        arena.matrix(dtype, tokens, spec.vocabulary.next_multiple_of(8)).cols_in(0..spec.vocabulary)
    }
}
