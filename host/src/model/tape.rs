//! Backpropagation through many blocks, with or without activation checkpointing.

use tb_kernels::ops::Convert;

use super::block::Block;
use super::pass::{Activations, Gradients, Pass};
use super::spec::Spec;
use crate::device::{Arena, View};
use crate::types::{DType, Matrix, Result};

/// What a forward pass through all blocks leaves for the backward pass.
pub struct Tape {
    /// One set for each block, or with checkpointing one set for all.
    activations: Vec<Activations>,
    /// With checkpointing: each block's input, from which its activations are computed again.
    inputs: Vec<Matrix>,
}

impl Tape {
    /// Plans for batches of up to so many tokens. Checkpointing costs a third more time and saves most of the memory.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64, checkpoints: bool) -> Self {
        let (sets, inputs) = if checkpoints { (1, spec.depth()) } else { (spec.depth(), 0) };
        Self {
            activations: (0..sets).map(|_| Activations::for_backward(arena, spec, tokens)).collect(),
            inputs: (0..inputs).map(|_| arena.matrix(DType::F32, tokens, spec.stream_width)).collect(),
        }
    }

    /// Whether the backward pass runs each block's forward pass again.
    pub fn has_checkpoints(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Room for a pass that is not recorded, while the tape is not in use.
    pub fn spare(&self) -> Activations {
        self.activations[0]
    }

    /// Takes a batch through all blocks, in place.
    pub fn forward(&self, pass: &Pass, blocks: &[Block], residual: Matrix) -> Result<()> {
        blocks.iter().enumerate().try_for_each(|(index, block)| self.forward_block(pass, index, block, residual))
    }

    /// Takes a batch through the block with this index, in place.
    pub fn forward_block(&self, pass: &Pass, index: usize, block: &Block, residual: Matrix) -> Result<()> {
        let pass = self.pass_of(pass, index);
        let Some(input) = self.inputs.get(index) else { return block.forward(&pass, residual) };
        pass.engine.run(Convert { source: residual, out: input.top(residual.rows), reverse: false })?;
        block.forward(&pass.forward_only(), residual)
    }

    /// Goes back down to the block `lowest`. The blocks share the places of their parameters' gradients, so `visit` is
    /// called with each block's index while they are that block's.
    pub fn backward(
        &self,
        pass: &Pass,
        blocks: &[Block],
        gradients: &Gradients,
        tokens: u64,
        lowest: usize,
        mut visit: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        for (index, block) in blocks.iter().enumerate().skip(lowest).rev() {
            self.backward_block(pass, index, block, gradients, tokens)?;
            visit(index)?;
        }
        Ok(())
    }

    /// Goes back through the block with this index.
    pub fn backward_block(
        &self,
        pass: &Pass,
        index: usize,
        block: &Block,
        gradients: &Gradients,
        tokens: u64,
    ) -> Result<()> {
        let pass = self.pass_of(pass, index);
        if let Some(input) = self.inputs.get(index) {
            block.recompute(&pass, input.top(tokens))?;
        }
        block.backward(&pass, gradients, tokens)
    }

    fn pass_of<'a>(&self, pass: &Pass<'a>, index: usize) -> Pass<'a> {
        Pass { activations: self.activations[index % self.activations.len()], ..*pass }
    }
}
