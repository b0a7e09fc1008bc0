//! From the residual stream to logits: the final norm and the LM head.

use tb_kernels::ops::SoftCap;

use super::norm::{Norm, NormStats};
use super::spec::Spec;
use super::transfer::Transfer;
use super::weight::{KernelPolicy, Weight};
use crate::device::{Arena, Engine, View};
use crate::formats::Checkpoint;
use crate::types::{DType, Matrix, Result};

/// The final norm and the LM head on the device.
#[derive(Clone)]
pub struct Head {
    name: String,
    /// The final norm, which has places for its gradients.
    pub norm: Norm,
    /// vocabulary x hidden size, bf16.
    pub weights: Matrix,
    /// The bound of the logits' tanh soft cap, or 0 for none.
    pub(super) soft_cap: f32,
}

impl Head {
    /// Plans its weights.
    pub fn new(arena: &mut Arena, spec: &Spec) -> Self {
        Self {
            name: spec.head.name.clone(),
            weights: arena.matrix(DType::Bf16, spec.vocab_size, spec.hidden_size),
            norm: Norm::with_gradients(arena, &spec.head.norm),
            soft_cap: spec.head.soft_cap,
        }
    }

    /// Plans a matrix with a column for each token id, whose rows start on 16 bytes whatever the vocabulary's size.
    pub fn plan_logits(arena: &mut Arena, spec: &Spec, dtype: DType, tokens: u64) -> Matrix {
        arena.matrix(dtype, tokens, spec.vocab_size.next_multiple_of(8)).cols_in(0..spec.vocab_size)
    }

    /// Its tensors, by their names.
    pub(super) fn tensors(&self) -> impl Iterator<Item = (String, Matrix)> {
        [(self.name.clone(), self.weights)].into_iter().chain(self.norm.tensors().map(|(name, own)| (name, own.value)))
    }

    /// Loads its weights.
    pub fn load(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.tensors().try_for_each(|(name, matrix)| transfer.load(engine, checkpoint, &name, matrix))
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
        self.norm.forward(engine, residual, normed, NormStats::NONE)?;
        self.project(engine, policy, normed, logits)
    }

    /// Computes the logits of rows that have been through the final norm.
    pub(super) fn project(&self, engine: &Engine, policy: KernelPolicy, normed: Matrix, logits: Matrix) -> Result<()> {
        Weight::Dense(self.weights).apply(engine, policy, normed, logits, false, Matrix::ABSENT)?;
        if self.soft_cap == 0.0 {
            return Ok(());
        }
        engine.run(SoftCap { logits, gradient: Matrix::ABSENT, cap: self.soft_cap })
    }
}
