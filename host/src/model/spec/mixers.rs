//! The specs of the mixers beside plain attention.

use tb_kernels::ops::{CausalConv, DeltaHeads};

use super::norm::NormSpec;
use super::projection::ProjectionSpec;

/// Gated DeltaNet, a linear attention whose state has a fixed size.
#[derive(Clone, Debug)]
pub struct DeltaNetSpec {
    /// The queries, keys, values and output gate.
    pub(in crate::model) input: ProjectionSpec,
    pub(in crate::model) out: ProjectionSpec,
    /// The names of the layers whose rows give β and the decay, which are as many in each.
    pub(in crate::model) gates: Vec<String>,
    /// The names of the convolution's weights, of the logarithms of the decay rates, and of the decay's bias.
    pub(in crate::model) convolution: String,
    pub(in crate::model) log_rates: String,
    pub(in crate::model) rate_bias: String,
    /// That of each head's output.
    pub(in crate::model) norm: NormSpec,
    pub(in crate::model) heads: DeltaHeads,
    /// Whether all outputs of a key and its value heads are neighbours in each layer, as in Qwen3-Next.
    pub(in crate::model) interleaves_heads: bool,
}

/// Multi-head latent attention. A head's key and value come from one narrow latent, and all heads share the part of the key
/// that RoPE turns. Only those two are cached.
#[derive(Clone, Debug)]
pub struct LatentSpec {
    /// The queries or their latent, then the latent of the keys and values, then the shared part of the keys.
    pub(in crate::model) down: ProjectionSpec,
    /// If the queries have a latent: its norm, and the layer that expands it.
    pub(in crate::model) query_up: Option<Box<(NormSpec, ProjectionSpec)>>,
    pub(in crate::model) kv_norm: NormSpec,
    pub(in crate::model) kv_up: ProjectionSpec,
    pub(in crate::model) out: ProjectionSpec,
    pub(in crate::model) heads: u64,
    /// A head's channels of a key that RoPE leaves alone, those that it turns, and those of a value.
    pub(in crate::model) plain_dim: u64,
    pub(in crate::model) rope_dim: u64,
    pub(in crate::model) value_dim: u64,
    /// Whether RoPE turns neighbouring channels.
    pub(in crate::model) interleaves_rope: bool,
    /// Multiplies the scores before the softmax.
    pub(in crate::model) scale: f32,
}

impl DeltaNetSpec {
    /// The channels that are convolved, which are the queries, the keys and the values.
    pub(in crate::model) fn channels(&self) -> u64 {
        2 * self.heads.key_width() + self.heads.value_width()
    }

    /// The values of a sequence's state: the convolution's earlier inputs, and the heads' matrices.
    pub(in crate::model) fn state_widths(&self) -> [u64; 2] {
        [(CausalConv::TAPS as u64 - 1) * self.channels(), u64::from(self.heads.key_dim) * self.heads.value_width()]
    }
}

impl LatentSpec {
    pub(in crate::model) fn head_dim(&self) -> u64 {
        self.plain_dim + self.rope_dim
    }

    /// The values that the cache holds for a token.
    pub(in crate::model) fn cache_width(&self) -> u64 {
        self.kv_up.inputs + self.rope_dim
    }
}
