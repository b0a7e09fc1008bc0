//! A whole model on the device, for the passes that cannot go a block at a time.

use super::block::Block;
use super::decoding_formats::DecodingFormats;
use super::embedding::Embedder;
use super::head::Head;
use super::memory::BlockLayout;
use super::spec::{OperatorSpec, Spec};
use super::sublayer::Sublayer;
use super::transfer::Transfer;
use super::weight::WeightFormat;
use crate::device::{Arena, Engine};
use crate::formats::Checkpoint;
use crate::types::{DType, Result};

/// All of a model's weights.
#[derive(Clone)]
pub struct Network {
    /// Its architecture.
    pub spec: Spec,
    /// The embedding tables.
    pub embedder: Embedder,
    /// The blocks, in the order that data reaches them.
    pub blocks: Vec<Block>,
    /// The final norm and the LM head, which shares the token table's memory if the model ties them.
    pub head: Head,
}

impl Network {
    /// Plans a model whose embedder takes up to so many tokens at once.
    pub fn new(arena: &mut Arena, spec: &Spec, tokens: u64, layout: BlockLayout) -> Self {
        let blocks = layout.resident(arena, spec);
        Self::around(arena, spec, tokens, blocks, WeightFormat::Dense)
    }

    /// Plans a model in some formats for a decoder, which has its own room for token ids.
    pub fn for_decoding(arena: &mut Arena, spec: &Spec, formats: &DecodingFormats) -> Self {
        let layout = BlockLayout { placement: &|projection| formats.placement(projection), gradients: None };
        let blocks = layout.resident(arena, spec);
        Self::around(arena, spec, 0, blocks, formats.head)
    }

    /// Plans a model of which only one block is on the device at a time. Its user loads each block before it runs it.
    pub fn streamed(arena: &mut Arena, spec: &Spec, tokens: u64, layout: BlockLayout) -> Self {
        let blocks = layout.streamed(arena, spec);
        Self::around(arena, spec, tokens, blocks, WeightFormat::Dense)
    }

    fn around(arena: &mut Arena, spec: &Spec, tokens: u64, blocks: Vec<Block>, head: WeightFormat) -> Self {
        let head = Head::in_format(arena, spec, head);
        let table = if spec.shares_table() {
            head.weights
        } else {
            arena.matrix(DType::Bf16, spec.vocab_size, spec.hidden_size)
        };
        Self { spec: spec.clone(), embedder: Embedder::with_table(arena, spec, table, tokens), blocks, head }
    }

    /// The bytes of weights that one token is multiplied by, if it goes to every expert.
    pub fn weight_bytes(&self) -> u64 {
        let projections = self.blocks.iter().flat_map(Block::projections);
        projections.map(|projection| projection.weight().bytes()).sum::<u64>() + self.head.active.bytes()
    }

    /// The bytes of them that a step of so many sequences is expected to read, if routers choose evenly.
    pub fn bytes_read(&self, sequences: u64) -> f64 {
        let unread = |sublayer: &Sublayer| {
            let OperatorSpec::Moe(moe) = &sublayer.spec.operator else { return 0.0 };
            let routed = sublayer.projections().into_iter().filter(|own| own.spec.experts > 1);
            let idle = (1.0 - moe.top_k as f64 / moe.experts.down.experts as f64).powf(sequences as f64);
            idle * routed.map(|own| own.weight().bytes()).sum::<u64>() as f64
        };
        self.weight_bytes() as f64 - self.blocks.iter().map(|block| unread(&block.ffn)).sum::<f64>()
    }

    /// Loads all its tensors.
    pub fn load(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        self.blocks.iter().try_for_each(|block| block.load(engine, transfer, checkpoint))?;
        self.load_ends(engine, transfer, checkpoint)
    }

    /// Loads the tensors that are outside the blocks.
    pub fn load_ends(&self, engine: &Engine, transfer: Transfer, checkpoint: &Checkpoint) -> Result<()> {
        match self.spec.shares_table() {
            true => self.embedder.load_others(engine, transfer, checkpoint),
            false => self.embedder.load(engine, transfer, checkpoint),
        }?;
        self.head.load(engine, transfer, checkpoint)
    }
}
