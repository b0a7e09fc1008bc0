//! The spec of one transformer block.

use std::ops::Range;

use tb_kernels::Activation;

use super::carried::{KvSource, TailSpec};
use super::mixers::{DeltaNetSpec, LatentSpec};
use super::norm::NormSpec;
use super::projection::ProjectionSpec;

/// A token mixer and a feed-forward network, each of which adds to the residual stream.
#[derive(Clone, Debug)]
pub struct BlockSpec {
    /// What the names of its tensors start with, such as `model.layers.3`.
    pub name: String,
    /// The sublayer through which tokens see one another.
    pub mixer: SublayerSpec,
    /// The sublayer that works on each token alone.
    pub ffn: SublayerSpec,
    /// Whether both sublayers read the block's input, as in GPT-NeoX.
    pub is_parallel: bool,
}

/// `residual += post_norm(operator(norm(residual)))`.
#[derive(Clone, Debug)]
pub struct SublayerSpec {
    /// The norm of the operator's input, which OLMo lacks.
    pub norm: Option<NormSpec>,
    /// What the sublayer computes.
    pub operator: OperatorSpec,
    /// A norm of the operator's output, as in Gemma.
    pub post_norm: Option<NormSpec>,
    /// Whether that norm takes the sum instead, as in OPT-350M: `residual = post_norm(residual + operator(residual))`.
    pub norms_sum: bool,
    pub(in crate::model) tail: Option<Box<TailSpec>>,
}

/// Which of a block's two sublayers something belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    /// The token mixer.
    Mixer,
    /// The feed-forward network.
    Ffn,
}

/// What a sublayer computes between its norms.
#[derive(Clone, Debug)]
pub enum OperatorSpec {
    /// Causal softmax attention.
    Attention(AttentionSpec),
    /// The same with a low-rank cache.
    Latent(LatentSpec),
    /// A recurrence in place of attention.
    DeltaNet(DeltaNetSpec),
    /// One MLP for all tokens.
    Mlp(MlpSpec),
    /// A mixture of experts.
    Moe(MoeSpec),
}

/// Multi-head attention, which is GQA if it has fewer KV heads than query heads.
#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub(in crate::model) qkv: ProjectionSpec,
    pub(in crate::model) out: ProjectionSpec,
    /// Those of the queries, the keys and the values, as far as it has any. Each is as wide as one head or as all.
    pub(in crate::model) norms: Vec<NormSpec>,
    pub(in crate::model) kv_source: KvSource,
    /// The carried columns in which it leaves its keys and values for later blocks.
    pub(in crate::model) lends_kv: Option<Range<u64>>,
    pub(in crate::model) heads: u64,
    pub(in crate::model) kv_heads: u64,
    pub(in crate::model) head_dim: u64,
    /// Whether a head's query, key and value are neighbours in the projection's output, as in GPT-NeoX.
    pub(in crate::model) interleaves_heads: bool,
    /// Whether each head's query is followed by a gate, whose sigmoid multiplies that head's output.
    pub(in crate::model) is_gated: bool,
    /// Which of the model's RoPE variants rotates queries and keys.
    pub(in crate::model) rope: Option<usize>,
    /// Whether it turns neighbouring channels, as in GLM.
    pub(in crate::model) interleaves_rope: bool,
    /// Multiplies the scores before the softmax.
    pub(in crate::model) scale: f32,
    /// The bound of the scores' tanh soft cap, or 0 for none.
    pub(in crate::model) soft_cap: f32,
    pub(in crate::model) sliding_window: Option<u32>,
}

/// `down(activation(gate) * up)`, or without a gate `down(activation(up))`.
#[derive(Clone, Debug)]
pub struct MlpSpec {
    /// The gate's rows, then those of the up projection.
    pub gate_up: ProjectionSpec,
    /// The projection back to the residual stream.
    pub down: ProjectionSpec,
    pub(in crate::model) activation: Activation,
}

/// MLPs of one shape, of which a router chooses the top k for each token.
#[derive(Clone, Debug)]
pub struct MoeSpec {
    /// The name of the router's weight.
    pub(in crate::model) router: String,
    /// All experts, stacked.
    pub(in crate::model) experts: MlpSpec,
    pub(in crate::model) top_k: u64,
    /// Whether the chosen experts' weights are scaled to sum to 1.
    pub(in crate::model) normalizes_top_k: bool,
    /// Without it, the router takes a softmax.
    pub(in crate::model) sigmoid: Option<SigmoidSpec>,
    pub(in crate::model) shared: Option<Box<SharedSpec>>,
    /// The name of a factor for each expert, which multiplies its weight.
    pub(in crate::model) expert_scales: Option<String>,
    pub(in crate::model) beside: Option<Box<BesideSpec>>,
}

/// A dense MLP beside the experts, as in Gemma 4. The two branches have norms of their own, and their outputs are added.
#[derive(Clone, Debug)]
pub struct BesideSpec {
    pub(in crate::model) mlp: MlpSpec,
    /// For the MLP, the experts and the router.
    pub(in crate::model) input_norms: [NormSpec; 3],
    /// For the first two.
    pub(in crate::model) output_norms: [NormSpec; 2],
}

/// DeepSeek's router. An expert's score is a sigmoid, and experts are chosen by that plus a bias, within the groups whose
/// best two have the highest sum.
#[derive(Clone, Debug)]
pub struct SigmoidSpec {
    pub(in crate::model) selection_bias: String,
    pub(in crate::model) groups: u64,
    pub(in crate::model) top_groups: u64,
    /// Multiplies the chosen experts' weights.
    pub(in crate::model) scale: f32,
}

/// An expert that every token goes through.
#[derive(Clone, Debug)]
pub struct SharedSpec {
    pub(in crate::model) mlp: MlpSpec,
    /// The name of a row whose product with the input, through a sigmoid, weights the output.
    pub(in crate::model) gate: Option<String>,
}

impl BlockSpec {
    /// Both sublayers, in the order that data reaches them.
    pub fn sublayers(&self) -> [&SublayerSpec; 2] {
        [&self.mixer, &self.ffn]
    }

    /// The projections of both sublayers, in the order that data reaches them.
    pub fn projections(&self) -> impl Iterator<Item = &ProjectionSpec> {
        self.sublayers().into_iter().flat_map(|sublayer| sublayer.operator.projections())
    }

    /// The values that the KV cache holds for one token.
    pub fn kv_cache_width(&self) -> u64 {
        match &self.mixer.operator {
            _ if self.kv_lender().is_some() => 0,
            OperatorSpec::Attention(attention) => 2 * attention.kv_width(),
            OperatorSpec::Latent(latent) => latent.cache_width(),
            OperatorSpec::DeltaNet(_) | OperatorSpec::Mlp(_) | OperatorSpec::Moe(_) => 0,
        }
    }

    /// The index of the earlier block whose KV cache it reads, if it has none of its own.
    pub fn kv_lender(&self) -> Option<usize> {
        match self.mixer.operator {
            OperatorSpec::Attention(AttentionSpec { kv_source: KvSource::Block { index, .. }, .. }) => Some(index),
            _ => None,
        }
    }

    /// The values of its recurrent state for one sequence.
    pub fn state_width(&self) -> u64 {
        if let OperatorSpec::DeltaNet(own) = &self.mixer.operator { own.state_widths().iter().sum() } else { 0 }
    }
}

impl OperatorSpec {
    /// The sublayer that it serves as.
    pub fn half(&self) -> Half {
        match self {
            Self::Attention(_) | Self::Latent(_) | Self::DeltaNet(_) => Half::Mixer,
            Self::Mlp(_) | Self::Moe(_) => Half::Ffn,
        }
    }

    /// Its projections, in the order that data reaches them.
    pub fn projections(&self) -> Vec<&ProjectionSpec> {
        match self {
            Self::Attention(attention) => vec![&attention.qkv, &attention.out],
            Self::Latent(own) => [&own.down]
                .into_iter()
                .chain(own.query_up.iter().map(|up| &up.1))
                .chain([&own.kv_up, &own.out])
                .collect(),
            Self::DeltaNet(own) => vec![&own.input, &own.out],
            Self::Mlp(mlp) => vec![&mlp.gate_up, &mlp.down],
            Self::Moe(moe) => {
                let dense = moe.shared.iter().map(|own| &own.mlp).chain(moe.beside.iter().map(|own| &own.mlp));
                dense.chain([&moe.experts]).flat_map(|mlp| [&mlp.gate_up, &mlp.down]).collect()
            }
        }
    }

    /// The width of its input and of its output.
    pub fn hidden_size(&self) -> u64 {
        match self {
            Self::Attention(AttentionSpec { out, .. })
            | Self::Latent(LatentSpec { out, .. })
            | Self::DeltaNet(DeltaNetSpec { out, .. }) => out.outputs,
            Self::Mlp(mlp) | Self::Moe(MoeSpec { experts: mlp, .. }) => mlp.gate_up.inputs,
        }
    }
}

impl MoeSpec {
    /// The experts that a token goes through, with any shared one.
    pub(in crate::model) fn slots_per_token(&self) -> u64 {
        self.top_k + u64::from(self.shared.is_some())
    }

    pub(in crate::model) fn shared_gate(&self) -> Option<&String> {
        self.shared.as_ref()?.gate.as_ref()
    }

    /// The rows of the router, and below them any shared expert's gate, so that both take one GEMM.
    pub(in crate::model) fn router_rows(&self) -> u64 {
        self.experts.down.experts + u64::from(self.shared_gate().is_some())
    }
}

impl AttentionSpec {
    /// The width of all queries of a token.
    pub(in crate::model) fn query_width(&self) -> u64 {
        self.heads * self.head_dim
    }

    /// The width of all keys of a token, and of all its values.
    pub(in crate::model) fn kv_width(&self) -> u64 {
        self.kv_heads * self.head_dim
    }

    /// The width of all three.
    pub(in crate::model) fn qkv_width(&self) -> u64 {
        self.query_width() + 2 * self.kv_width()
    }
}

impl MlpSpec {
    /// The inner width of one expert.
    pub fn intermediate_size(&self) -> u64 {
        self.down.inputs
    }
}
