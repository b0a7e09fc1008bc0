//! An architecture as data: the sizes, the options and the tensor names of each part of a model.
//!
//! Every block has a spec of its own, so a model may mix kinds of blocks.

mod block;
mod carried;
mod mixers;
mod norm;
mod projection;

pub use block::{
    AttentionSpec, BesideSpec, BlockSpec, Half, MlpSpec, MoeSpec, OperatorSpec, SharedSpec, SigmoidSpec, SublayerSpec,
};
pub use carried::{KvSource, PerLayerEmbedding, PerLayerInput, TailSpec};
pub use mixers::{DeltaNetSpec, LatentSpec};
pub use norm::{NormKind, NormSpec};
pub use projection::{Layer, LayerNames, ProjectionKind, ProjectionSpec, bias_name};

/// A decoder-only language model.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The `model_type` of its language model.
    pub family: &'static str,
    /// The width of a token's hidden state.
    pub hidden_size: u64,
    /// The columns of the residual stream: the hidden state, and then whatever else blocks hand on.
    pub stream_width: u64,
    /// The number of token ids.
    pub vocab_size: u64,
    /// The longest sequence that the model was made for.
    pub context_length: u64,
    /// The token that opens a document.
    pub start_token: Option<u32>,
    /// The token that every window of text must start with, even in the middle of a document.
    pub window_opener: Option<u32>,
    /// The token that ends a document.
    pub end_token: Option<u32>,
    /// The tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// From token ids to the residual stream.
    pub embedding: EmbeddingSpec,
    /// The transformer blocks, in the order that data reaches them. There is at least one.
    pub blocks: Vec<BlockSpec>,
    /// From the residual stream to logits.
    pub head: HeadSpec,
    /// The RoPE variants that the blocks' attention refers to by index.
    pub(super) ropes: Vec<RopeSpec>,
    pub(super) multipliers: Multipliers,
}

/// Constant factors around the blocks, which are 1 in most families.
#[derive(Clone, Copy, Debug)]
pub(super) struct Multipliers {
    pub embedding: f32,
    /// That of each sublayer's output. No kernel applies it: the residual stream is kept divided by it instead, which
    /// changes only [`EmbeddingSpec::scale`] and the norms' epsilon.
    pub residual: f32,
    pub logit_divisor: f32,
}

/// The embedding tables.
#[derive(Clone, Debug)]
pub struct EmbeddingSpec {
    /// The name of the token table.
    pub name: String,
    /// Multiplies each token's row.
    pub(super) scale: f32,
    pub(super) positions: Option<LearnedPositions>,
    pub(super) per_layer: Option<PerLayerEmbedding>,
    pub(super) projection: Option<TableProjection>,
}

/// A linear layer between a narrow token table and the residual stream, as in OPT-350M.
#[derive(Clone, Debug)]
pub(super) struct TableProjection {
    pub name: String,
    /// The width of the table.
    pub width: u64,
    /// Whether it leads from the table to the stream.
    pub widens: bool,
}

/// A table of position embeddings, which older models have in place of RoPE.
#[derive(Clone, Debug)]
pub(super) struct LearnedPositions {
    pub name: String,
    pub rows: u64,
    /// The row of position 0.
    pub offset: u64,
}

/// The final norm and the LM head.
#[derive(Clone, Debug)]
pub struct HeadSpec {
    /// The name of the output matrix, which is that of the token table if the two are tied.
    pub name: String,
    /// The norm before it.
    pub norm: NormSpec,
    /// The bound of the logits' tanh soft cap, or 0 for none.
    pub(super) soft_cap: f32,
    pub(super) projection: Option<TableProjection>,
}

/// The frequencies of rotary position embedding.
#[derive(Clone, Debug)]
pub(super) struct RopeSpec {
    /// Radians a token, for each pair of a head's channels that is rotated.
    pub frequencies: Vec<f64>,
    /// LongRoPE's other frequencies, for sequences longer than the given length.
    pub long: Option<(u64, Vec<f64>)>,
    /// Multiplies the cosines and sines.
    pub magnitude: f64,
    /// The base of the frequencies before they were scaled.
    pub base: f64,
    pub scaling: RopeScaling,
    pub query_growth: Option<QueryGrowth>,
}

/// Multiplies a query by `1 + beta ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug)]
pub(super) struct QueryGrowth {
    pub beta: f64,
    pub period: u64,
}

/// How a config derived RoPE's frequencies, for a format that stores the rule and not its result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RopeScaling {
    None,
    Linear(f64),
    Llama3,
    Yarn {
        factor: f64,
        /// The context that the model was trained with.
        original: u64,
        /// Whether it blends the same pairs of channels as the paper does.
        has_usual_ramp: bool,
        /// Its magnitude over the paper's.
        extra_magnitude: f64,
    },
    LongRope,
    /// Only the fastest pairs turn.
    Proportional,
}

impl Spec {
    /// The context unless a user asks for another. With a longer one, LongRoPE would turn short texts otherwise too.
    pub fn usual_context(&self) -> u64 {
        self.ropes.iter().filter_map(|rope| Some(rope.long.as_ref()?.0)).fold(self.context_length, u64::min)
    }

    /// The number of blocks.
    pub fn depth(&self) -> u64 {
        self.blocks.len() as u64
    }

    /// What the names of the tensors of the block with this index start with.
    pub(super) fn block_name(&self, index: u64) -> String {
        format!("{}{index}", self.blocks[0].name.trim_end_matches('0'))
    }

    /// Whether the LM head is the token table.
    pub fn is_tied(&self) -> bool {
        self.embedding.name == self.head.name
    }

    /// Whether the two are also one matrix on the device.
    pub(super) fn shares_table(&self) -> bool {
        self.is_tied() && self.head.projection.is_none()
    }

    /// Whether any block has a recurrent state, which no page of the KV cache holds.
    pub fn has_state(&self) -> bool {
        self.blocks.iter().any(|block| block.state_width() > 0)
    }

    /// Whether any block is a mixture of experts.
    pub fn has_experts(&self) -> bool {
        self.sublayers().any(|sublayer| matches!(sublayer.operator, OperatorSpec::Moe(_)))
    }

    /// Whether a forward pass needs the host on the way, for experts that no grouped GEMM takes.
    pub fn needs_host(&self) -> bool {
        let is_ungrouped = |moe: &MoeSpec| !(moe.experts.gate_up.is_grouped() && moe.experts.down.is_grouped());
        self.sublayers().any(|sublayer| matches!(&sublayer.operator, OperatorSpec::Moe(moe) if is_ungrouped(moe)))
    }

    /// Whether a training step does. A mixture's backward pass has a GEMM for each expert, whose rows the host must fetch.
    pub fn training_needs_host(&self) -> bool {
        self.has_experts()
    }

    /// The sublayers of all blocks, in the order that data reaches them.
    pub fn sublayers(&self) -> impl Iterator<Item = &SublayerSpec> {
        self.blocks.iter().flat_map(BlockSpec::sublayers)
    }

    /// The projections of all blocks, in the order that data reaches them.
    pub fn projections(&self) -> impl Iterator<Item = &ProjectionSpec> {
        self.blocks.iter().flat_map(BlockSpec::projections)
    }

    /// The most input features of any projection.
    pub fn widest_input(&self) -> u64 {
        self.projections().map(|own| own.inputs).fold(0, u64::max)
    }

    /// Whether another model has the same vocabulary, learned positions and shapes of projections.
    pub fn has_shape_of(&self, other: &Self) -> bool {
        let sizes = |spec: &Self| (spec.vocab_size, spec.embedding.positions.as_ref().map(|table| table.rows));
        let shape = |projection: &ProjectionSpec| (projection.experts, projection.outputs, projection.inputs);
        sizes(self) == sizes(other) && self.projections().map(shape).eq(other.projections().map(shape))
    }
}
