//! The families of models that can be run: their tensors' names, their fixed choices and their configs' defaults.

/// Whether a family has something.
#[derive(Clone, Copy, Debug)]
pub enum Has {
    Never,
    Always,
    /// If this key of the config is true.
    If(&'static str),
}

use Has::{Always, If, Never};

/// The names of a mixture of experts, within a block.
#[derive(Debug)]
pub struct Mixture {
    pub module: &'static str,
    /// The gate, up and down projections.
    pub layers: [&'static str; 3],
    /// Whether the chosen experts' weights are made to sum to 1.
    pub normalizes: Has,
}

/// What the models of one `model_type` have in common. Names lack their `.weight`.
#[derive(Debug)]
pub struct Family {
    pub model_type: &'static str,
    /// What may stand before every name but the head's.
    pub prefixes: &'static [&'static str],
    pub embedding: &'static str,
    /// A table of learned positions in place of rotary ones, and the rows before that of position 0.
    pub places: Option<(&'static str, u64)>,
    pub blocks: &'static str,
    pub final_norm: &'static str,
    pub heads: &'static [&'static str],
    /// Before each half of a block.
    pub norms: [&'static str; 2],
    /// After each half, before its result joins the residual stream.
    pub post_norms: Option<[&'static str; 2]>,
    /// Of each head's query and key.
    pub head_norms: Option<[&'static str; 2]>,
    /// The layers of each site. A single one holds all the site's rows.
    pub sites: [&'static [&'static str]; 4],
    pub biases: [Has; 4],
    pub mixture: Option<Mixture>,
    /// Layer norms with biases, in place of RMS norms.
    pub centers: bool,
    /// Gains are stored less 1, and embeddings are scaled by the root of the width.
    pub is_gemma: bool,
    pub is_gated: bool,
    /// Whether a head's query, key and value are neighbours in their layer's output.
    pub interleaves_heads: bool,
    /// Whether both halves of a block read its input.
    pub is_parallel: Has,
    pub slides: Has,
    /// Its own keys for those that Llama's config has.
    pub keys: &'static [(&'static str, &'static str)],
    /// What transformers takes for a missing key, as the inside of a JSON object. A key that is not read for this
    /// family, such as a soft cap's, is read only if it stands here.
    pub defaults: &'static str,
}

const ATTENTION_BIAS: Has = If("attention_bias");

const LLAMA: Family = Family {
    model_type: "llama",
    prefixes: &["model.", ""],
    embedding: "embed_tokens",
    places: None,
    blocks: "layers",
    final_norm: "norm",
    heads: &["lm_head"],
    norms: ["input_layernorm", "post_attention_layernorm"],
    post_norms: None,
    head_norms: None,
    sites: [
        &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        &["self_attn.o_proj"],
        &["mlp.gate_proj", "mlp.up_proj"],
        &["mlp.down_proj"],
    ],
    biases: [ATTENTION_BIAS, ATTENTION_BIAS, If("mlp_bias"), If("mlp_bias")],
    mixture: None,
    centers: false,
    is_gemma: false,
    is_gated: true,
    interleaves_heads: false,
    is_parallel: Never,
    slides: Never,
    keys: &[],
    defaults: "",
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    biases: [Never; 4],
    slides: Always,
    defaults: r#""num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096"#,
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]),
    biases: [ATTENTION_BIAS, ATTENTION_BIAS, Never, Never],
    slides: If("use_sliding_window"),
    defaults: r#""num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
        "sliding_window": 4096, "max_window_layers": 28"#,
    ..LLAMA
};

const GEMMA2: Family = Family {
    model_type: "gemma2",
    norms: ["input_layernorm", "pre_feedforward_layernorm"],
    post_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
    biases: QWEN3.biases,
    is_gemma: true,
    slides: Always,
    keys: &[("hidden_act", "hidden_activation")],
    defaults: r#""num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 2, "final_logit_softcapping": 30,
        "attn_logit_softcapping": 50"#,
    ..LLAMA
};

/// What the families from before Llama share.
const CLASSIC: Family = Family { biases: [Always; 4], centers: true, is_gated: false, ..LLAMA };

pub static FAMILIES: [Family; 12] = [
    LLAMA,
    MISTRAL,
    Family {
        model_type: "qwen2",
        head_norms: None,
        biases: [Always, Never, Never, Never],
        defaults: r#""num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096,
            "max_window_layers": 28"#,
        ..QWEN3
    },
    QWEN3,
    Family {
        model_type: "phi3",
        sites: [&["self_attn.qkv_proj"], &["self_attn.o_proj"], &["mlp.gate_up_proj"], &["mlp.down_proj"]],
        defaults: r#""max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 1"#,
        ..MISTRAL
    },
    GEMMA2,
    Family {
        model_type: "gemma3_text",
        prefixes: &["model.", "language_model.model.", "model.language_model.", ""],
        heads: &["lm_head", "language_model.lm_head"],
        head_norms: QWEN3.head_norms,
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
        places: Some(("wpe", 0)),
        blocks: "h",
        final_norm: "ln_f",
        norms: ["ln_1", "ln_2"],
        sites: [&["attn.c_attn"], &["attn.c_proj"], &["mlp.c_fc"], &["mlp.c_proj"]],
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
        heads: &["embed_out", "lm_head"],
        sites: [&["attention.query_key_value"], &["attention.dense"], &["mlp.dense_h_to_4h"], &["mlp.dense_4h_to_h"]],
        biases: [ATTENTION_BIAS, ATTENTION_BIAS, Always, Always],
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
        places: Some(("embed_positions", 2)),
        final_norm: "final_layer_norm",
        norms: ["self_attn_layer_norm", "final_layer_norm"],
        sites: [LLAMA.sites[0], &["self_attn.out_proj"], &["fc1"], &["fc2"]],
        biases: [If("enable_bias"); 4],
        keys: &[("intermediate_size", "ffn_dim"), ("hidden_act", "activation_function")],
        defaults: r#""activation_function": "relu", "rms_norm_eps": 1e-5, "enable_bias": true,
            "tie_word_embeddings": true"#,
        ..CLASSIC
    },
    Family {
        model_type: "mixtral",
        mixture: Some(Mixture { module: "block_sparse_moe", layers: ["w1", "w3", "w2"], normalizes: Always }),
        keys: &[("num_experts", "num_local_experts")],
        defaults: r#""num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_experts_per_tok": 2"#,
        ..MISTRAL
    },
    Family {
        model_type: "qwen3_moe",
        mixture: Some(Mixture {
            module: "mlp",
            layers: ["gate_proj", "up_proj", "down_proj"],
            normalizes: If("norm_topk_prob"),
        }),
        keys: &[("intermediate_size", "moe_intermediate_size")],
        defaults: r#""num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
            "num_experts_per_tok": 8"#,
        ..QWEN3
    },
];
