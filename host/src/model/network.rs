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
        let blocks = (0..spec.blocks).map(|_| Block::new(arena, spec)).collect();
        Self::around(arena, spec, blocks, tokens)
    }

    /// Plans one for forward passes alone, which holds some sites only packed. Any that is not 2:4 is pruned by
    /// magnitude as it is loaded.
    pub fn packed(arena: &mut Arena, spec: &Spec, tokens: u64, is_packed: impl Fn(u64, Site) -> bool) -> Self {
        let choices: Vec<_> = (0..spec.blocks)
            .map(|index| Site::ALL.map(|site| Block::can_pack(spec, site) && is_packed(index, site)))
            .collect();
        let count = |site: Site| spec.shape(site).0 * spec.shape(site).1;
        let largest =
            Site::ALL.into_iter().filter(|&site| choices.iter().any(|own| own[site as usize])).map(count).max();
        // Each passes through here on its way.
        let passage = arena.matrix(DType::Bf16, 1, largest.unwrap_or(0));
        let block = |own: &[bool; 4]| {
            let weights = Site::ALL.map(|site| match (own[site as usize], spec.shape(site)) {
                (true, (rows, cols)) => passage.reused(DType::Bf16, rows, cols),
                (false, (rows, cols)) => arena.matrix(DType::Bf16, rows, cols),
            });
            let mut block = Block::around(arena, spec, weights).packing(arena, spec, |site| own[site as usize]);
            block.always_packs = true;
            block
        };
        let blocks = choices.iter().map(block).collect();
        Self::around(arena, spec, blocks, tokens)
    }

    fn around(arena: &mut Arena, spec: &Spec, blocks: Vec<Block>, tokens: u64) -> Self {
        let head = Head::new(arena, spec);
        let table = if spec.is_tied() { head.weights } else { arena.like(head.weights, DType::Bf16) };
        Self { embedder: Embedder::with_table(arena, spec, table, tokens), blocks, head }
    }

    /// The bytes of weights that one token is multiplied with, if it goes to every expert.
    pub fn weight_bytes(&self) -> u64 {
        let operands = self.blocks.iter().flat_map(|block| Site::ALL.map(|site| block.operands(site))).flatten();
        operands.chain([self.head.weights]).map(|matrix| matrix.bytes() as u64).sum()
    }

    /// Makes it this model.
    pub fn load(&self, engine: &Engine, transfer: Transfer, model: &Model) -> Result<()> {
        transfer.load_all(
            engine,
            model.checkpoint,
            &self.embedder.tensors(&model.spec)[usize::from(model.spec.is_tied())..],
        )?;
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
                pass.recompute(block, input.top(tokens))?;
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
