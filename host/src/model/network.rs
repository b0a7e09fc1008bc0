//! A whole model on the device, for the passes that cannot go a block at a time.

use tb_kernels::ops::Convert;

use super::{Activations, Block, Embedder, Gradients, Head, Model, Pass, Site, Spec, Transfer};
use crate::device::{Arena, Engine, View};
use crate::types::{DType, Matrix, Result};

/// All of a model's weights.
#[derive(Clone)]
pub struct Network {
    /// Its start.
    pub embedder: Embedder,
    /// Its blocks, from the bottom.
    pub blocks: Vec<Block>,
    /// Its end, which shares the embedding table if the model ties them.
    pub head: Head,
}

impl Network {
    /// Plans one, which takes up to so many tokens at once.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64) -> Self {
        let (head, blocks) = (Head::new(arena, spec), (0..spec.blocks).map(|_| Block::new(arena, spec)).collect());
        let table = if spec.is_tied() { head.weights } else { arena.like(head.weights, DType::Bf16) };
        Self { embedder: Embedder::with_table(arena, table, tokens), blocks, head }
    }

    /// Makes it this model.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model) -> Result<()> {
        if !model.spec.is_tied() {
            self.embedder.load(engine, transfer, model)?;
        }
        (0..).zip(&self.blocks).try_for_each(|(index, block)| block.load(engine, transfer, model, index))?;
        self.head.load(engine, transfer, model)
    }
}

/// What a forward pass through many blocks leaves for the backward pass.
pub struct Tape {
    /// One for each block, or one for all.
    activations: Vec<Activations>,
    /// In that case each block's input, from which its activations are computed again.
    inputs: Vec<Matrix>,
}

impl Tape {
    /// Plans for batches of up to so many tokens. To `recompute` costs a third more time and saves most of the memory.
    pub fn new(arena: &mut Arena, spec: &Spec, [tokens, window]: [u64; 2], recompute: bool) -> Self {
        let (sets, inputs) = if recompute { (1, spec.blocks) } else { (spec.blocks, 0) };
        Self {
            activations: (0..sets).map(|_| Activations::for_backward(arena, spec, tokens, window)).collect(),
            inputs: (0..inputs).map(|_| arena.matrix(DType::F32, tokens, spec.width)).collect(),
        }
    }

    /// Room for a pass that is not recorded, while the tape is not in use.
    pub fn spare(&self) -> Activations {
        self.activations[0]
    }

    /// Takes a batch through all blocks, in place.
    pub fn forward(&self, pass: &Pass, blocks: &[Block], residual: Matrix) -> Result<()> {
        for (index, block) in blocks.iter().enumerate() {
            if let Some(input) = self.inputs.get(index) {
                pass.engine.run(Convert { source: residual, out: input.top(residual.rows), reverse: false })?;
            }
            self.pass_of(pass, index).forward(block, residual)?;
        }
        Ok(())
    }

    /// Goes back down to the block `lowest`, and calls `visit` while `gradients` holds each block's.
    pub fn backward(
        &self,
        pass: &Pass,
        blocks: &[Block],
        (gradients, tokens): (&Gradients, u64),
        lowest: usize,
        mut visit: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        for (index, block) in blocks.iter().enumerate().skip(lowest).rev() {
            let pass = self.pass_of(pass, index);
            if let Some(input) = self.inputs.get(index) {
                pass.close_half(block, Site::AttentionOut, input.top(tokens))?;
                pass.input_of(block, Site::MlpOut, input.top(tokens))?;
            }
            pass.backward(block, gradients, tokens)?;
            visit(index)?;
        }
        Ok(())
    }

    fn pass_of<'a>(&self, pass: &Pass<'a>, index: usize) -> Pass<'a> {
        pass.with(self.activations[index % self.activations.len()])
    }
}
