//! Gemma 4's second embedding of a token, which has a part for each block.

use tb_kernels::ops::GatherRows;

use super::norm::{Norm, NormStats};
use super::spec::{PerLayerEmbedding, Spec};
use super::weight::{KernelPolicy, Weight};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// The tokens that are projected at once.
const SLICE: u64 = 1024;

#[derive(Clone)]
pub(super) struct PerLayerEmbedder {
    spec: PerLayerEmbedding,
    table: Matrix,
    projection: Matrix,
    norm: Norm,
    /// A slice of the first embedding, and its projection.
    scratch: [Matrix; 2],
}

impl PerLayerEmbedder {
    pub fn new(arena: &mut Arena, model: &Spec, spec: &PerLayerEmbedding) -> Self {
        let width = model.depth() * spec.norm.size;
        Self {
            spec: spec.clone(),
            table: arena.matrix(DType::Bf16, spec.table.1, width),
            projection: arena.matrix(DType::Bf16, width, model.hidden_size),
            norm: Norm::with_gradients(arena, &spec.norm),
            scratch: [model.hidden_size, width].map(|cols| arena.matrix(DType::Bf16, SLICE, cols)),
        }
    }

    /// Its tensors, by their names.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Matrix)> {
        let matrices = [(self.spec.table.0.clone(), self.table), (self.spec.projection.clone(), self.projection)];
        matrices.into_iter().chain(self.norm.tensors().map(|(name, own)| (name, own.value)))
    }

    /// Fills the first of the carried columns, given the operation that looks up the first embedding.
    pub fn look_up(&self, engine: &Engine, first: GatherRows, carried: Matrix) -> Result<()> {
        let (out, scale) = (carried.cols_in(0..self.table.cols), (self.spec.norm.size as f32).sqrt());
        engine.run(GatherRows { table: self.table, out, scale, ..first })?;
        for rows in (0..out.rows).step_by(SLICE as usize).map(|top| top..out.rows.min(top + SLICE)) {
            let [embedded, projected] = self.scratch.map(|all| all.top(rows.end - rows.start));
            engine.run(GatherRows { picks: first.picks.rows_in(rows.clone()), out: embedded, ..first })?;
            Weight::Dense(self.projection).apply(
                engine,
                KernelPolicy::BatchInvariant,
                embedded,
                projected,
                false,
                Matrix::ABSENT,
            )?;
            self.norm.forward(engine, projected, out.rows_in(rows), NormStats::NONE)?;
        }
        Ok(())
    }
}
