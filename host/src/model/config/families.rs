//! The families of models that can be run. One whose blocks are made of known parts is one more entry of [`FAMILIES`].

use super::family::Has::{self, Always, If, Never};
use super::family::{Family, LocalBlocks, MoeFamily, OtherMixer, PositionTable, SharedExpert};
use crate::model::spec::NormKind;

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
    attention_norm: Some("input_layernorm"),
    attention_post_norm: None,
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    qkv_bias: ATTENTION_BIAS,
    attention_out: "self_attn.o_proj",
    attention_out_bias: ATTENTION_BIAS,
    has_qk_norms: Never,
    norms_all_heads: false,
    interleaves_rope: false,
    has_gqa: true,
    interleaves_heads: false,
    gates_attention: false,
    other_mixer: None,
    has_sliding_window: Never,
    local_blocks: LocalBlocks::AlwaysAll,
    mlp_norm: Some("post_attention_layernorm"),
    mlp_post_norm: None,
    gate_up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
    is_gated: true,
    mlp_bias: If("mlp_bias"),
    moe: None,
    is_gemma4: false,
    keys: &[],
    defaults: "",
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    // It may be the language model of one that also sees images.
    prefixes: &["model.", "language_model.model.", "model.language_model.", ""],
    lm_heads: &["lm_head", "language_model.lm_head"],
    qkv_bias: Never,
    attention_out_bias: Never,
    mlp_bias: Never,
    has_sliding_window: Always,
    defaults: r#""num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096"#,
    ..LLAMA
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    has_qk_norms: Always,
    mlp_bias: Never,
    has_sliding_window: If("use_sliding_window"),
    local_blocks: LocalBlocks::Later,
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
    mlp_norm: Some("pre_feedforward_layernorm"),
    mlp_post_norm: Some("post_feedforward_layernorm"),
    mlp_bias: Never,
    has_sliding_window: Always,
    local_blocks: LocalBlocks::Periodic,
    keys: &[("hidden_act", "hidden_activation")],
    defaults: r#""num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 2, "final_logit_softcapping": 30,
        "attn_logit_softcapping": 50, "bos_token_id": 2"#,
    ..LLAMA
};

const GRANITE: Family = Family {
    model_type: "granite",
    defaults: r#""embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
        "num_local_experts": 8, "num_experts_per_tok": 2"#,
    ..LLAMA
};

const OLMO2: Family = Family {
    model_type: "olmo2",
    attention_norm: None,
    attention_post_norm: Some("post_attention_layernorm"),
    has_qk_norms: Always,
    norms_all_heads: true,
    mlp_norm: None,
    mlp_post_norm: Some("post_feedforward_layernorm"),
    mlp_bias: Never,
    defaults: r#""rms_norm_eps": 1e-5, "eos_token_id": 50279"#,
    ..LLAMA
};

const QWEN_EXPERTS: MoeFamily = MoeFamily {
    module: "mlp",
    routers: &["gate"],
    gate_up: &["gate_proj", "up_proj"],
    down: &["down_proj"],
    size_key: "moe_intermediate_size",
    normalizes_top_k: If("norm_topk_prob"),
    selection_bias: None,
    shared: None,
};

const MIXTRAL_EXPERTS: MoeFamily = MoeFamily {
    module: "block_sparse_moe",
    gate_up: &["w1", "w3"],
    down: &["w2"],
    size_key: "intermediate_size",
    normalizes_top_k: Always,
    ..QWEN_EXPERTS
};

const DEEPSEEK_EXPERTS: MoeFamily = MoeFamily {
    selection_bias: Some("gate.e_score_correction_bias"),
    shared: Some(SharedExpert::Plain),
    ..QWEN_EXPERTS
};

const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    prefixes: MISTRAL.prefixes,
    norm_kind: NormKind::RmsZeroCentered,
    has_qk_norms: Always,
    gates_attention: true,
    other_mixer: Some(OtherMixer::DeltaNet { interleaves_heads: false }),
    mlp_bias: Never,
    defaults: r#""num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25"#,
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
    Family { model_type: "ministral", local_blocks: LocalBlocks::All, ..MISTRAL },
    Family {
        model_type: "ministral3",
        defaults: r#""num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
            "llama_4_scaling_beta": null, "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16,
            "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}"#,
        ..MISTRAL
    },
    Family {
        model_type: "smollm3",
        has_sliding_window: If("use_sliding_window"),
        local_blocks: LocalBlocks::WithoutRope,
        defaults: r#""num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
            "tie_word_embeddings": true, "no_rope_layer_interval": 4"#,
        ..LLAMA
    },
    GRANITE,
    OLMO2,
    Family {
        model_type: "olmo3",
        has_sliding_window: Always,
        local_blocks: LocalBlocks::Periodic,
        // Sliding windows have the same base, but no scaling.
        keys: &[("rope_local_base_freq", "rope_theta")],
        defaults: r#""rms_norm_eps": 1e-5, "eos_token_id": 50279, "rope_theta": 5e5, "sliding_window": 4096,
            "sliding_window_pattern": 4"#,
        ..OLMO2
    },
    Family {
        model_type: "glm4",
        attention_post_norm: Some("post_self_attn_layernorm"),
        attention_out_bias: Never,
        interleaves_rope: true,
        mlp_post_norm: Some("post_mlp_layernorm"),
        gate_up: &["mlp.gate_up_proj"],
        mlp_bias: Never,
        defaults: r#""num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072,
            "rms_norm_eps": 1.5625e-7, "attention_bias": true, "partial_rotary_factor": 0.5"#,
        ..LLAMA
    },
    Family {
        model_type: "qwen2",
        has_qk_norms: Never,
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
        prefixes: MISTRAL.prefixes,
        lm_heads: MISTRAL.lm_heads,
        has_qk_norms: Always,
        defaults: r#""vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "tie_word_embeddings": true,
            "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6,
            "rope_local_base_freq": 1e4, "final_logit_softcapping": null, "bos_token_id": 2, "eos_token_id": 1"#,
        ..GEMMA2
    },
    Family {
        model_type: "gemma4_text",
        prefixes: MISTRAL.prefixes,
        norm_kind: NormKind::Rms,
        has_qk_norms: Always,
        moe: Some(MoeFamily { module: "", routers: &["router.proj"], normalizes_top_k: Always, ..QWEN_EXPERTS }),
        is_gemma4: true,
        keys: &[("hidden_act", "hidden_activation"), ("num_experts_per_tok", "top_k_experts")],
        defaults: r#""vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "tie_word_embeddings": true,
            "attention_multiplier": 1, "sliding_window": 512, "sliding_window_pattern": 6, "rope_local_base_freq": 1e4,
            "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
            "final_logit_softcapping": null, "use_bidirectional_attention": null, "enable_moe_block": false,
            "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256, "bos_token_id": 2, "eos_token_id": 1"#,
        ..GEMMA2
    },
    Family {
        model_type: "gpt2",
        prefixes: &["transformer.", ""],
        embedding: "wte",
        positions: Some(PositionTable { name: "wpe", offset: 0 }),
        blocks: "h",
        final_norm: "ln_f",
        attention_norm: Some("ln_1"),
        mlp_norm: Some("ln_2"),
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
        attention_norm: Some("self_attn_layer_norm"),
        mlp_norm: Some("final_layer_norm"),
        attention_out: "self_attn.out_proj",
        gate_up: &["fc1"],
        down: "fc2",
        qkv_bias: If("enable_bias"),
        attention_out_bias: If("enable_bias"),
        mlp_bias: If("enable_bias"),
        keys: &[("intermediate_size", "ffn_dim"), ("hidden_act", "activation_function")],
        defaults: r#""activation_function": "relu", "rms_norm_eps": 1e-5, "enable_bias": true,
            "tie_word_embeddings": true, "do_layer_norm_before": true, "word_embed_proj_dim": null"#,
        ..CLASSIC
    },
    Family {
        model_type: "mixtral",
        moe: Some(MIXTRAL_EXPERTS),
        keys: &[("num_experts", "num_local_experts")],
        defaults: r#""num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
            "rope_theta": 1e6, "num_experts_per_tok": 2"#,
        ..MISTRAL
    },
    Family {
        model_type: "qwen3_moe",
        local_blocks: LocalBlocks::AlwaysAll,
        moe: Some(QWEN_EXPERTS),
        defaults: r#""num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
            "num_experts_per_tok": 8, "intermediate_size": 6144, "decoder_sparse_step": 1, "mlp_only_layers": []"#,
        ..QWEN3
    },
    Family {
        model_type: "qwen2_moe",
        qkv_bias: If("qkv_bias"),
        attention_out_bias: Never,
        has_qk_norms: Never,
        local_blocks: LocalBlocks::EarlierEven,
        moe: Some(MoeFamily { shared: Some(SharedExpert::Gated), ..QWEN_EXPERTS }),
        defaults: r#""num_key_value_heads": 16, "max_position_embeddings": 32768, "qkv_bias": true,
            "sliding_window": 4096, "max_window_layers": 28, "num_experts_per_tok": 4, "intermediate_size": 5632,
            "shared_expert_intermediate_size": 5632, "decoder_sparse_step": 1, "mlp_only_layers": []"#,
        ..QWEN3
    },
    Family {
        model_type: "glm4_moe",
        attention_out_bias: Never,
        has_qk_norms: If("use_qk_norm"),
        mlp_bias: Never,
        moe: Some(DEEPSEEK_EXPERTS),
        keys: &[("num_experts", "n_routed_experts")],
        defaults: r#""num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5, "num_experts_per_tok": 8, "norm_topk_prob": true, "first_k_dense_replace": 1"#,
        ..LLAMA
    },
    Family {
        model_type: "granitemoe",
        moe: Some(MoeFamily { routers: &["router.layer", "router"], gate_up: &[], down: &[], ..MIXTRAL_EXPERTS }),
        keys: &[("num_experts", "num_local_experts")],
        ..GRANITE
    },
    Family {
        model_type: "qwen3_next",
        other_mixer: Some(OtherMixer::DeltaNet { interleaves_heads: true }),
        moe: Some(MoeFamily { shared: Some(SharedExpert::Gated), ..QWEN_EXPERTS }),
        defaults: r#""num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25, "intermediate_size": 5632, "moe_intermediate_size": 512, "num_experts": 512,
            "shared_expert_intermediate_size": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
            "decoder_sparse_step": 1, "mlp_only_layers": []"#,
        ..QWEN3_5
    },
    QWEN3_5,
    Family {
        model_type: "qwen3_5_moe_text",
        moe: Some(MoeFamily { normalizes_top_k: Always, shared: Some(SharedExpert::Gated), ..QWEN_EXPERTS }),
        defaults: r#""num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
            "num_experts": 256, "num_experts_per_tok": 8"#,
        ..QWEN3_5
    },
    Family {
        model_type: "deepseek_v3",
        other_mixer: Some(OtherMixer::Latent),
        has_gqa: false,
        mlp_bias: Never,
        moe: Some(DEEPSEEK_EXPERTS),
        keys: &[("num_experts", "n_routed_experts"), ("head_dim", "qk_rope_head_dim")],
        defaults: r#""max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128, "v_head_dim": 128, "rope_interleave": true, "moe_intermediate_size": 2048,
            "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
            "routed_scaling_factor": 2.5, "first_k_dense_replace": 3"#,
        ..LLAMA
    },
];
