//! From the residual stream to logits: the final norm and the LM head.

use tb_kernels::ops::SoftCap;

use super::norm::{Norm, NormStats};
use super::spec::Spec;
use super::table::TableSource;
use super::transfer::Transfer;
use super::weight::{KernelPolicy, Weight, WeightFormat};
use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::types::{DType, Matrix, Result};

/// The rows of a compressed head that are expanded at once, for a batch of many sequences.
const STAGING_ROWS: u64 = 1024;

/// The final norm and the LM head on the device.
#[derive(Clone)]
pub struct Head {
    name: String,
    /// The final norm, which has places for its gradients.
    pub norm: Norm,
    /// vocabulary x hidden size, bf16. A compressed head has them only if they are also the token table.
    pub weights: Matrix,
    source: TableSource,
    /// What forward passes multiply by.
    pub(super) active: Weight,
    staging: Matrix,
    /// The bound of the logits' tanh soft cap, or 0 for none.
    pub(super) soft_cap: f32,
}

impl Head {
    /// Plans its weights, dense.
    pub fn new(arena: &mut Arena, spec: &Spec) -> Self {
        Self::in_format(arena, spec, WeightFormat::Dense)
    }

    pub(super) fn in_format(arena: &mut Arena, spec: &Spec, format: WeightFormat) -> Self {
        let (rows, cols, is_dense) = (spec.vocab_size, spec.hidden_size, format == WeightFormat::Dense);
        let weights = arena.optional(is_dense || spec.shares_table(), DType::Bf16, rows, cols);
        Self {
            name: spec.head.name.clone(),
            weights,
            source: TableSource::new(arena, &spec.head.name, spec.head.projection.as_ref(), weights),
            active: if is_dense { Weight::Dense(weights) } else { Weight::new(arena, format, rows, cols) },
            staging: arena.optional(!is_dense, DType::Bf16, 1, rows.min(STAGING_ROWS) * cols),
            norm: Norm::with_gradients(arena, &spec.head.norm),
            soft_cap: spec.head.soft_cap,
        }
    }

    /// Plans a matrix with a column for each token id, whose rows start on 16 bytes whatever the vocabulary's size.
    pub fn plan_logits(arena: &mut Arena, spec: &Spec, dtype: DType, tokens: u64) -> Matrix {
        arena.matrix(dtype, tokens, spec.vocab_size.next_multiple_of(8)).cols_in(0..spec.vocab_size)
    }

    /// Its dense tensors, by their names.
    pub(super) fn tensors(&self) -> impl Iterator<Item = (String, Matrix)> {
        self.source.tensors().into_iter().chain(self.norm.tensors().map(|(name, own)| (name, own.value)))
    }

    /// Loads its weights.
    pub fn load(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        if self.active.format() != WeightFormat::Dense {
            self.active.load(engine, transfer, checkpoint, checkpoint.require(&self.name)?, self.staging)?;
        }
        self.source.load(engine, transfer, checkpoint)?;
        self.norm.tensors().try_for_each(|(name, own)| transfer.load(engine, checkpoint, &name, own.value))
    }

    /// Computes the logits of some rows of the residual stream. `normed` is bf16 scratch memory of their shape.
    pub fn forward(
        &self,
        engine: &Engine,
        policy: KernelPolicy,
        residual: Matrix,
        normed: Matrix,
        logits: Matrix,
    ) -> Result<()> {
        self.norm.forward(engine, residual.cols_in(0..normed.cols), normed, NormStats::NONE)?;
        self.project(engine, policy, normed, logits)
    }

    /// Computes the logits of rows that have been through the final norm.
    pub(super) fn project(&self, engine: &Engine, policy: KernelPolicy, normed: Matrix, logits: Matrix) -> Result<()> {
        self.active.apply(engine, policy, normed, logits, false, self.staging)?;
        if self.soft_cap == 0.0 {
            return Ok(());
        }
        engine.run(SoftCap { logits, gradient: Matrix::ABSENT, cap: self.soft_cap })
    }
}
