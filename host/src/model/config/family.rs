//! The families of models that can be run: their tensors' names, their fixed choices and their configs' defaults.
//!
//! A family whose blocks are made of known parts is one more entry of [`FAMILIES`].

use crate::model::spec::NormKind;

/// Whether a family has something.
#[derive(Clone, Copy, Debug)]
pub enum Has {
    Never,
    Always,
    /// If this key of the config is true.
    If(&'static str),
}

use Has::{Always, If, Never};

/// The names and keys of a mixture of experts. Names are within a block.
#[derive(Debug)]
pub struct MoeFamily {
    pub module: &'static str,
    pub gate_up: &'static [&'static str],
    pub down: &'static [&'static str],
    /// The config's key for one expert's inner width.
    pub size_key: &'static str,
    /// Whether the chosen experts' weights are scaled to sum to 1.
    pub normalizes_top_k: Has,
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

    pub attention_norm: &'static str,
    /// A norm of attention's output, before it joins the residual stream.
    pub attention_post_norm: Option<&'static str>,
    /// The query, key and value layers, or one layer that holds all three.
    pub qkv: &'static [&'static str],
    pub qkv_bias: Has,
    pub attention_out: &'static str,
    pub attention_out_bias: Has,
    /// The norms of each head's query and of each head's key.
    pub qk_norms: Option<[&'static str; 2]>,
    /// Whether the config may give fewer KV heads than query heads.
    pub has_gqa: bool,
    /// Whether a head's query, key and value are neighbours in their layer's output.
    pub interleaves_heads: bool,
    pub has_sliding_window: Has,

    pub mlp_norm: &'static str,
    /// A norm of the MLP's output, before it joins the residual stream.
    pub mlp_post_norm: Option<&'static str>,
    /// The gate and up layers, or one layer that holds both, or the up layer of an MLP without a gate.
    pub gate_up: &'static [&'static str],
    pub down: &'static str,
    pub is_gated: bool,
    pub mlp_bias: Has,
    pub moe: Option<MoeFamily>,

    /// Keys of Llama's config, each with this family's key for the same setting.
    pub keys: &'static [(&'static str, &'static str)],
    /// What transformers takes for a missing key, as the inside of a JSON object. A key that only some families have,
    /// such as a soft cap's, is read only if it stands here.
    pub defaults: &'static str,
}

const ATTENTION_BIAS: Has = If("attention_bias");

const LLAMA: Family = Family {
    model_type: "llama",
    prefixes: &["model.", ""],
    embedding: "embed_tokens",
    scales_embedding: false,
    needs_start_token: false,
    positions: None,
    blocks: "layers",
    final_norm: "norm",
    lm_heads: &["lm_head"],
    norm_kind: NormKind::Rms,
    is_parallel: Never,
    attention_norm: "input_layernorm",
    attention_post_norm: None,
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    qkv_bias: ATTENTION_BIAS,
    attention_out: "self_attn.o_proj",
    attention_out_bias: ATTENTION_BIAS,
    qk_norms: None,
    has_gqa: true,
    interleaves_heads: false,
    has_sliding_window: Never,
    mlp_norm: "post_attention_layernorm",
    mlp_post_norm: None,
    gate_up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
    is_gated: true,
    mlp_bias: If("mlp_bias"),
    moe: None,
    keys: &[],
    defaults: "",
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    qkv_bias: Never,
    attention_out_bias: Never,
    mlp_bias: Never,
    has_sliding_window: Always,
    defaults: r#""num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096"#,
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    qk_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]),
    mlp_bias: Never,
    has_sliding_window: If("use_sliding_window"),
    defaults: r#""num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
        "sliding_window": 4096, "max_window_layers": 28"#,
    ..LLAMA
};

const GEMMA2: Family = Family {
    model_type: "gemma2",
    scales_embedding: true,
    needs_start_token: true,
    norm_kind: NormKind::RmsZeroCentered,
    attention_post_norm: Some("post_attention_layernorm"),
    mlp_norm: "pre_feedforward_layernorm",
    mlp_post_norm: Some("post_feedforward_layernorm"),
    mlp_bias: Never,
    has_sliding_window: Always,
    keys: &[("hidden_act", "hidden_activation")],
    defaults: r#""num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 2, "final_logit_softcapping": 30,
        "attn_logit_softcapping": 50, "bos_token_id": 2"#,
    ..LLAMA
};

/// What the families from before Llama share.
const CLASSIC: Family = Family {
    norm_kind: NormKind::Layer,
    has_gqa: false,
    qkv_bias: Always,
    attention_out_bias: Always,
    mlp_bias: Always,
    is_gated: false,
    ..LLAMA
};

pub static FAMILIES: &[Family] = &[
    LLAMA,
    MISTRAL,
    Family {
        model_type: "qwen2",
        qk_norms: None,
        qkv_bias: Always,
        attention_out_bias: Never,
        defaults: r#""num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096,
            "max_window_layers": 28"#,
        ..QWEN3
    },
    QWEN3,
    Family {
        model_type: "phi3",
        qkv: &["self_attn.qkv_proj"],
        gate_up: &["mlp.gate_up_proj"],
        defaults: r#""max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 1"#,
        ..MISTRAL
    },
    GEMMA2,
    Family {
        model_type: "gemma3_text",
        prefixes: &["model.", "language_model.model.", "model.language_model.", ""],
        lm_heads: &["lm_head", "language_model.lm_head"],
        qk_norms: QWEN3.qk_norms,
        defaults: r#""vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "tie_word_embeddings": true,
            "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6,
            "rope_local_base_freq": 1e4, "final_logit_softcapping": null, "bos_token_id": 2, "eos_token_id": 1"#,
        ..GEMMA2
    },
    Family {
        model_type: "gpt2",
        prefixes: &["transformer.", ""],
        embedding: "wte",
        positions: Some(PositionTable { name: "wpe", offset: 0 }),
        blocks: "h",
        final_norm: "ln_f",
        attention_norm: "ln_1",
        mlp_norm: "ln_2",
        qkv: &["attn.c_attn"],
        attention_out: "attn.c_proj",
        gate_up: &["mlp.c_fc"],
        down: "mlp.c_proj",
        keys: &[
            ("hidden_size", "n_embd"),
            ("num_attention_heads", "n_head"),
            ("num_hidden_layers", "n_layer"),
            ("intermediate_size", "n_inner"),
            ("max_position_embeddings", "n_positions"),
            ("hidden_act", "activation_function"),
            ("rms_norm_eps", "layer_norm_epsilon"),
        ],
        defaults: r#""n_positions": 1024, "n_inner": null, "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true, "scale_attn_weights": true,
            "scale_attn_by_inverse_layer_idx": false"#,
        ..CLASSIC
    },
    Family {
        model_type: "gpt_neox",
        prefixes: &["gpt_neox.", ""],
        embedding: "embed_in",
        final_norm: "final_layer_norm",
        lm_heads: &["embed_out", "lm_head"],
        qkv: &["attention.query_key_value"],
        attention_out: "attention.dense",
        gate_up: &["mlp.dense_h_to_4h"],
        down: "mlp.dense_4h_to_h",
        qkv_bias: ATTENTION_BIAS,
        attention_out_bias: ATTENTION_BIAS,
        interleaves_heads: true,
        is_parallel: If("use_parallel_residual"),
        keys: &[
            ("rms_norm_eps", "layer_norm_eps"),
            ("rope_theta", "rotary_emb_base"),
            ("partial_rotary_factor", "rotary_pct"),
        ],
        defaults: r#""hidden_act": "gelu", "layer_norm_eps": 1e-5, "use_parallel_residual": true,
            "attention_bias": true, "rotary_pct": 0.25"#,
        ..CLASSIC
    },
    Family {
        model_type: "opt",
        prefixes: &["model.decoder.", "decoder."],
        positions: Some(PositionTable { name: "embed_positions", offset: 2 }),
        final_norm: "final_layer_norm",
        attention_norm: "self_attn_layer_norm",
        mlp_norm: "final_layer_norm",
        attention_out: "self_attn.out_proj",
        gate_up: &["fc1"],
        down: "fc2",
        qkv_bias: If("enable_bias"),
        attention_out_bias: If("enable_bias"),
        mlp_bias: If("enable_bias"),
        keys: &[("intermediate_size", "ffn_dim"), ("hidden_act", "activation_function")],
        defaults: r#""activation_function": "relu", "rms_norm_eps": 1e-5, "enable_bias": true,
            "tie_word_embeddings": true"#,
        ..CLASSIC
    },
    Family {
        model_type: "mixtral",
        moe: Some(MoeFamily {
            module: "block_sparse_moe",
            gate_up: &["w1", "w3"],
            down: &["w2"],
            size_key: "intermediate_size",
            normalizes_top_k: Always,
        }),
        keys: &[("num_experts", "num_local_experts")],
        defaults: r#""num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_experts_per_tok": 2"#,
        ..MISTRAL
    },
    Family {
        model_type: "qwen3_moe",
        moe: Some(MoeFamily {
            module: "mlp",
            gate_up: &["gate_proj", "up_proj"],
            down: &["down_proj"],
            size_key: "moe_intermediate_size",
            normalizes_top_k: If("norm_topk_prob"),
        }),
        defaults: r#""num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
            "num_experts_per_tok": 8, "intermediate_size": 6144, "decoder_sparse_step": 1, "mlp_only_layers": []"#,
        ..QWEN3
    },
];
