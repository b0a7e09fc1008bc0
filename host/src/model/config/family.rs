//! What describes a family of models: its tensors' names, its fixed choices and its config's defaults.

use crate::model::spec::NormKind;

/// Whether a family has something.
#[derive(Clone, Copy, Debug)]
pub enum Has {
    Never,
    Always,
    /// If this key of the config is true.
    If(&'static str),
}

/// Which blocks have a model's sliding window, unless its config lists them in `layer_types`.
#[derive(Clone, Copy, Debug)]
pub enum LocalBlocks {
    /// All, and the config may not say otherwise.
    AlwaysAll,
    All,
    /// All but the last of every `sliding_window_pattern`.
    Periodic,
    /// Those from `max_window_layers` on.
    Later,
    /// Every second one before `max_window_layers`.
    EarlierEven,
    WithoutRope,
}

/// The names and keys of a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub struct MoeFamily {
    /// Its name within a block, if it has one. The other names are within it.
    pub module: &'static str,
    /// The names that the router may have.
    pub routers: &'static [&'static str],
    /// The layers of one expert, or none if experts are always stacked.
    pub gate_up: &'static [&'static str],
    pub down: &'static [&'static str],
    /// The config's key for one expert's inner width.
    pub size_key: &'static str,
    /// Whether the chosen experts' weights are scaled to sum to 1.
    pub normalizes_top_k: Has,
    /// The bias by which a sigmoid router chooses. A router without one takes a softmax.
    pub selection_bias: Option<&'static str>,
    pub shared: Option<SharedExpert>,
}

/// An MLP beside the experts, which every token goes through.
#[derive(Clone, Copy, Debug)]
pub enum SharedExpert {
    /// Qwen's, whose output a sigmoid gates.
    Gated,
    /// DeepSeek's, which is as wide as `n_shared_experts` of the others.
    Plain,
}

/// What takes the place of plain attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OtherMixer {
    /// Latent attention, in all blocks.
    Latent,
    /// Gated DeltaNet, in the blocks that `layer_types` names. Its layers are fused and interleaved, or else all apart.
    DeltaNet { interleaves_heads: bool },
}

/// A table of learned positions.
#[derive(Clone, Copy, Debug)]
pub struct PositionTable {
    pub name: &'static str,
    /// The row of position 0.
    pub offset: u64,
}

/// What the models of one `model_type` have in common. Names lack their `.weight`.
#[derive(Debug)]
pub struct Family {
    pub model_type: &'static str,
    /// What may stand before every name but the LM head's.
    pub prefixes: &'static [&'static str],
    pub embedding: &'static str,
    /// Whether embeddings are multiplied by the square root of the hidden size.
    pub scales_embedding: bool,
    /// Whether it predicts badly unless the first token of a window is the start token.
    pub needs_start_token: bool,
    /// Learned positions, in place of RoPE.
    pub positions: Option<PositionTable>,
    pub blocks: &'static str,
    pub final_norm: &'static str,
    /// The names that the LM head may have.
    pub lm_heads: &'static [&'static str],
    pub norm_kind: NormKind,
    /// Whether attention and the MLP both read the block's input.
    pub is_parallel: Has,

    /// A norm of attention's input.
    pub attention_norm: Option<&'static str>,
    /// A norm of attention's output, before it joins the residual stream.
    pub attention_post_norm: Option<&'static str>,
    /// The query, key and value layers, or one layer that holds all three.
    pub qkv: &'static [&'static str],
    pub qkv_bias: Has,
    pub attention_out: &'static str,
    pub attention_out_bias: Has,
    pub has_qk_norms: Has,
    /// Whether those norms span all heads, and not each head alone.
    pub norms_all_heads: bool,
    /// Whether RoPE turns neighbouring channels, and not those half of its width apart.
    pub interleaves_rope: bool,
    /// Whether the config may give fewer KV heads than query heads.
    pub has_gqa: bool,
    /// Whether a head's query, key and value are neighbours in their layer's output.
    pub interleaves_heads: bool,
    /// Whether each head's query is followed by a gate of its output.
    pub gates_attention: bool,
    pub other_mixer: Option<OtherMixer>,
    pub has_sliding_window: Has,
    pub local_blocks: LocalBlocks,

    /// A norm of the MLP's input.
    pub mlp_norm: Option<&'static str>,
    /// A norm of the MLP's output, before it joins the residual stream.
    pub mlp_post_norm: Option<&'static str>,
    /// The gate and up layers, or one layer that holds both, or the up layer of an MLP without a gate.
    pub gate_up: &'static [&'static str],
    pub down: &'static str,
    pub is_gated: bool,
    pub mlp_bias: Has,
    pub moe: Option<MoeFamily>,
    /// Whether its blocks have what Gemma 4 adds to those of Gemma 3.
    pub is_gemma4: bool,

    /// Keys of Llama's config, each with this family's key for the same setting.
    pub keys: &'static [(&'static str, &'static str)],
    /// What transformers takes for a missing key, as the inside of a JSON object. A key that only some families have,
    /// such as a soft cap's, is read only if it stands here.
    pub defaults: &'static str,
}
