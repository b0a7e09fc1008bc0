"""Writes a tiny random model of each family, with the logits and gradients that transformers computes for it.

python tools/tiny_families.py FOLDER [MODEL ...]

`TB_FAMILIES=FOLDER` then gives them to the tests.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

BUILT_IN = Path(__file__).parent.parent / "host/assets/tiny-llama"
WINDOWS, WINDOW = 2, 100
# Between a router's last choice and the next, so that rounding cannot swap them.
MARGIN = 0.08

TOKENS = {"vocab_size": json.loads((BUILT_IN / "config.json").read_text())["vocab_size"]}
TOKENS |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
LLAMA = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
ORIGINAL = {"original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1, 1.5, 2, 2.5, 3, 4], "long_factor": [2, 3, 5, 8, 13, 21]}
PHI = SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "partial_rotary_factor": 0.75}
GEMMA = LLAMA | {"query_pre_attn_scalar": 20, "sliding_window": 37}
GEMMA3: dict[str, Any] = GEMMA | {"sliding_window_pattern": 2, "rope_theta": 3e4, "rope_local_base_freq": 200.0}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
QWEN_MOE = LLAMA | {"moe_intermediate_size": 64, "num_experts": 5, "num_experts_per_tok": 3}
SLIDING = {"use_sliding_window": True, "sliding_window": 37}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 8, "patch_size": 4}
YARN: dict[str, Any] = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
MINISTRAL3 = LLAMA | {"model_type": "ministral3", "tie_word_embeddings": False}
MINISTRAL3 |= {
    "rope_parameters": YARN
    | {"rope_theta": 3e4, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5}
    | {"mscale": 1.0, "mscale_all_dim": 2.0}
}
NARROW = LLAMA | {"head_dim": 16}
GRANITE = NARROW | {"embedding_multiplier": 12.0, "attention_multiplier": 0.1, "residual_multiplier": 0.22}
GRANITE |= {"logits_scaling": 3.0, "rms_norm_eps": 0.05}
GLM_MOE = LLAMA | {"moe_intermediate_size": 64, "n_routed_experts": 6, "num_experts_per_tok": 2, "n_shared_experts": 2}
DELTA: dict[str, Any] = LLAMA | {"num_hidden_layers": 3, "full_attention_interval": 2, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 24, "linear_value_head_dim": 16}
# A head's output is at times near 0, and a smaller epsilon would have its norm magnify the rounding.
DELTA |= {"rms_norm_eps": 1e-3}
DELTA_MOE = DELTA | {"moe_intermediate_size": 64, "num_experts": 5, "num_experts_per_tok": 3}
DELTA_MOE |= {"shared_expert_intermediate_size": 64}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 4}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
LATENT: dict[str, Any] = SIZES | {"intermediate_size": 128, "moe_intermediate_size": 64, "num_key_value_heads": 4}
LATENT |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
LATENT |= {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
GEMMA4: dict[str, Any] = LLAMA | {"sliding_window": 37, "global_head_dim": 64, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 30.0}
GEMMA4_SMALL = GEMMA4 | {"num_hidden_layers": 5, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"layer_types": [*GEMMA4["layer_types"], "sliding_attention", *GEMMA4["layer_types"]]}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": TOKENS["vocab_size"]}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"use_bidirectional_attention": "vision"}
GEMMA4_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA4_VISION |= {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 4, "position_embedding_size": 4}
GEMMA4_AUDIO: dict[str, Any] = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA4_AUDIO |= {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16}

# Each as transformers 4 writes it, which is kept as config-4.json beside what version 5 makes of it.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": (
        "llama",
        LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    ),
    "llama3": (
        "llama",
        LLAMA
        | {
            "tie_word_embeddings": True,
            "rope_theta": 500.0,
            "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | ORIGINAL,
        },
    ),
    "mistral": ("mistral", LLAMA | {"sliding_window": 37}),
    "qwen2": ("qwen2", LLAMA | SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", LLAMA | {"rope_scaling": YARN}),
    "phi3": ("phi3", PHI | ORIGINAL | {"sliding_window": 99, "rope_scaling": {"type": "longrope"} | FACTORS}),
    "phi3-short": (
        "phi3",
        PHI | {"original_max_position_embeddings": 128, "rope_scaling": {"type": "longrope"} | FACTORS},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA3 | {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "query_pre_attn_scalar": 200},
    ),
    "gemma3-with-vision": (
        "gemma3",
        {"text_config": GEMMA3 | TOKENS, "vision_config": VISION, "mm_tokens_per_image": 1},
    ),
    "gpt2": ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", SIZES | {"intermediate_size": 128, "rotary_pct": 0.5, "rotary_emb_base": 500}),
    "gpt_neox-serial": (
        "gpt_neox",
        SIZES | {"intermediate_size": 96, "use_parallel_residual": False, "attention_bias": False},
    ),
    "opt": ("opt", SIZES | {"ffn_dim": 128}),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 4}),
    "mixtral-stacked": ("mixtral", LLAMA | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}),
    "qwen3_moe-stacked": ("qwen3_moe", QWEN_MOE | SLIDING),
    # Dense blocks of another width before and after one with experts.
    "qwen3_moe-mixed": (
        "qwen3_moe",
        QWEN_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "intermediate_size": 320},
    ),
    "ministral": ("ministral", LLAMA | {"sliding_window": 37, "layer_types": ["full_attention", "sliding_attention"]}),
    "mistral3-with-vision": (
        "mistral3",
        {"text_config": MINISTRAL3 | TOKENS, "vision_config": VISION | {"head_dim": 16}, "tie_word_embeddings": False},
    ),
    "smollm3": ("smollm3", LLAMA | SLIDING | {"no_rope_layer_interval": 2}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "olmo2": ("olmo2", NARROW),
    "olmo3": (
        "olmo3",
        NARROW | {"num_hidden_layers": 4, "sliding_window": 37, "rope_scaling": YARN | {"attention_factor": 0.8}},
    ),
    "glm4": ("glm4", NARROW | {"partial_rotary_factor": 0.75}),
    "qwen2_moe": ("qwen2_moe", QWEN_MOE | SLIDING | {"head_dim": 16, "shared_expert_intermediate_size": 96}),
    "glm4_moe": (
        "glm4_moe",
        GLM_MOE
        | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True},
    ),
    "glm4_moe-stacked": ("glm4_moe", GLM_MOE | {"norm_topk_prob": False, "first_k_dense_replace": 0}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 4, "tie_word_embeddings": True}),
    "opt-350m": ("opt", SIZES | {"ffn_dim": 128, "word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    # No grouped GEMM takes these experts, whose rows do not start on 16 bytes.
    "mixtral-narrow": ("mixtral", LLAMA | {"num_local_experts": 4, "intermediate_size": 36}),
    "qwen3_next": ("qwen3_next", DELTA_MOE | {"mlp_only_layers": [0]}),
    "qwen3_5": (
        "qwen3_5_text",
        DELTA
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "tie_word_embeddings": True}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    "qwen3_5-with-vision": (
        "qwen3_5",
        {"text_config": DELTA | TOKENS | {"rope_parameters": MROPE}, "vision_config": QWEN_VISION},
    ),
    "qwen3_5_moe-stacked": ("qwen3_5_moe_text", DELTA_MOE),
    "deepseek_v3": ("deepseek_v3", LATENT | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    # The published sizes of a head and of the latent, and queries without one of their own.
    "deepseek_v3-wide": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
        | {"v_head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "rope_interleave": False},
    ),
    "gemma4-with-towers": (
        "gemma4",
        {"text_config": GEMMA4_SMALL | TOKENS | {"pad_token_id": 0}}
        | {"vision_config": GEMMA4_VISION, "audio_config": GEMMA4_AUDIO},
    ),
    "gemma4-wide": ("gemma4_text", GEMMA4_LARGE | {"num_attention_heads": 2, "global_head_dim": 512}),
    "gemma4-stacked": (
        "gemma4_text",
        GEMMA4_LARGE | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
}


def model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if config.model_type in ("mistral3", "qwen3_5") else AutoModelForCausalLM


def selection_biases(model: Any) -> list[torch.Tensor]:
    return [buffer for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias")]


def randomize(model: Any, kind: str) -> None:
    """With values that bf16 holds, and large enough that every part of the model matters."""
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith(("weight", "scale")) and not kind.startswith(("gemma2", "gemma3"))
        # These families store a gain less 1, but for that of a DeltaNet's output.
        is_gain &= not kind.startswith(("qwen3_next", "qwen3_5")) or "linear_attn" in name
        inputs = weight.shape[0] if kind == "gpt2" and ".c_" in name else weight.shape[-1]
        spread = 0.3 if weight.ndim == 1 else inputs**-0.5
        # These mixers round more often. With a stream that starts as large as what they add, that does not compound.
        if kind.startswith(("qwen3_next", "qwen3_5", "deepseek")) and "embed_tokens" in name and not is_tied:
            spread = 1
        # Slow decays let a state hold many tokens.
        mean = -2 if name.endswith("A_log") else is_gain
        values = mean + spread * torch.randn_like(weight)
        # Gemma 4 does not scale its scores, and its router divides by the root of the width.
        if kind.startswith("gemma4") and name.endswith(("q_norm.weight", "router.scale")):
            values *= inputs ** (0.5 if "router" in name else -0.5)
        # Its blocks have three norms after their sublayers, whose rounding would compound.
        if kind.startswith("gemma4") and ".post_" in name:
            values *= 0.25
        weight.data = values.bfloat16().float()
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1).copy_(buffer.bfloat16())
    for bias in selection_biases(model):
        bias.copy_(0.1 * torch.randn_like(bias))


def lead(keys: torch.Tensor, chosen: int) -> torch.Tensor:
    """By how much the last of the highest keys beats the next."""
    best = torch.nn.functional.pad(keys, (0, 1), value=-torch.inf).topk(chosen + 1).values
    return best[..., -2] - best[..., -1]


def router_margin(router: Any, inputs: torch.Tensor) -> torch.Tensor:
    """For each token, about how far its logits are from choosing other experts."""
    if hasattr(router, "per_expert_scale"):
        logits = router.proj(router.norm(inputs) * router.scale * router.scalar_root_size)
        return lead(logits, router.config.top_k_experts)
    logits = inputs.flatten(0, -2) @ router.weight.T
    if not hasattr(router, "e_score_correction_bias"):
        return lead(logits, router.top_k)
    # A sigmoid's slope is at most a quarter.
    groups = 4 * (logits.sigmoid() + router.e_score_correction_bias).unflatten(1, (router.num_group, -1))
    sums = groups.topk(2).values.sum(-1)
    is_out = sums < sums.topk(router.topk_group).values[:, -1:]
    keys = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    return torch.minimum(lead(sums, router.topk_group), lead(keys, router.top_k))


def tokens_for(model: Any) -> torch.Tensor:
    """Random ones, drawn again where a router would be near a tie."""
    tokens = torch.randint(1, TOKENS["vocab_size"], (WINDOWS, WINDOW))
    margins: list[torch.Tensor] = []
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    for router in routers:
        router.register_forward_pre_hook(lambda own, inputs: margins.append(router_margin(own, inputs[0])))
    while routers:
        margins.clear()
        with torch.no_grad():
            model(tokens)
        close = (torch.stack(margins).amin(0) < MARGIN).view_as(tokens)
        if not close.any():
            break
        tokens[close] = torch.randint_like(tokens, 1, TOKENS["vocab_size"])[close]
    return tokens


def write(folder: Path, kind: str, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    old = json.dumps({"model_type": kind} | settings | TOKENS)
    config = AutoConfig.for_model(**json.loads(old))
    model = model_class(config).from_config(config, attn_implementation="eager")
    randomize(model.eval(), kind)
    names = {"save_original_format": not folder.name.endswith("stacked")}
    model.save_pretrained(folder, **names)
    (folder / "config-4.json").write_text(old)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(BUILT_IN / name, folder)

    tokens = tokens_for(model)
    logits = model(tokens).logits
    torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum").backward()
    # Saved as a model, the gradients get the names and layouts of its weights.
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    model.save_pretrained(folder / "expected", **names)
    path = folder / "expected/model.safetensors"
    expected = {name: values.bfloat16() for name, values in (load_file(path) | {"logits": logits.detach()}).items()}
    save_file(expected | {"tokens": tokens.int()}, path)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    transformers.logging.disable_progress_bar()
    for name in sys.argv[2:] or CONFIGS:
        write(Path(sys.argv[1], name), *CONFIGS[name])
