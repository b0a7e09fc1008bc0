"""Writes a model with random weights, to measure time and memory. It shows nothing of quality.

python benches/random_model.py FOLDER 135m|1.7b|7b|70b|30b-a3b BLOCKS
"""

import json
import sys
from pathlib import Path

import numpy as np

BUILT_IN = Path(__file__).parent.parent / "host/assets/tiny-llama"
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
# SmolLM2-135M and 1.7B, LLaMA-2-7B, LLaMA-3-70B and Qwen3-30B-A3B.
SHAPES = {
    "135m": (576, 1536, 9, 3, 49152),
    "1.7b": (2048, 8192, 32, 32, 49152),
    "7b": (4096, 11008, 32, 32, 32000),
    "70b": (8192, 28672, 64, 8, 128256),
    "30b-a3b": (2048, 768, 32, 4, 151936),
}
EXPERTS, HEAD_DIM = 128, 128
MIXTURE = {"model_type": "qwen3_moe", "head_dim": HEAD_DIM, "num_experts": EXPERTS, "num_experts_per_tok": 8}
MIXTURE |= {"moe_intermediate_size": 768, "norm_topk_prob": True}


def tensors_of(shape: str, blocks: int) -> dict[str, list[int]]:
    width, inner, heads, key_heads, vocabulary = SHAPES[shape]
    is_mixture = shape == "30b-a3b"
    head_dim = HEAD_DIM if is_mixture else width // heads
    block = {f"self_attn.{name}_proj": [head_dim * (heads if name == "q" else key_heads), width] for name in "qkv"}
    block |= {"self_attn.o_proj": [width, head_dim * heads]}
    for mlp in [f"mlp.experts.{expert}" for expert in range(EXPERTS)] if is_mixture else ["mlp"]:
        block |= {f"{mlp}.{name}_proj": [inner, width] for name in ("gate", "up")} | {
            f"{mlp}.down_proj": [width, inner]
        }
    if is_mixture:
        block |= {"mlp.gate": [EXPERTS, width], "self_attn.q_norm": [head_dim], "self_attn.k_norm": [head_dim]}
    block |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
    ends = {"model.embed_tokens": [vocabulary, width], "lm_head": [vocabulary, width], "model.norm": [width]}
    parts = {f"model.layers.{index}.{name}": sides for index in range(blocks) for name, sides in block.items()}
    return {f"{name}.weight": sides for name, sides in (ends | parts).items()}


def write(folder: Path, shape: str, blocks: int) -> None:
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    # Each matrix is another stretch of one pool, which is far quicker than fresh numbers. The upper half is bf16.
    fresh = (rng.standard_normal((1 << 26) - 5, np.float32) * 0.02).view(np.uint16)[1::2]
    pool = np.resize(fresh, SHAPES[shape][0] * SHAPES[shape][-1] + (1 << 20))
    header, tensors, end = {}, [], 0
    for name, sides in tensors_of(shape, blocks).items():
        is_matrix = len(sides) == 2
        values = (
            pool[rng.integers(1 << 20) :][: sides[0] * sides[1]] if is_matrix else np.full(sides, 0x3F80, np.uint16)
        )
        header[name] = {"dtype": "BF16", "shape": sides, "data_offsets": [end, end + values.nbytes]}
        tensors.append(values)
        end += values.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *(values.data for values in tensors)])
    config = {"model_type": "llama", "num_hidden_layers": blocks, "max_position_embeddings": 4096, "eos_token_id": 0}
    config |= MIXTURE if shape == "30b-a3b" else {}
    (folder / "config.json").write_text(json.dumps(config | dict(zip(SIZES, SHAPES[shape], strict=True))))
    # Every id gets a word, because a server sends a token only once it has text.
    tokenizer = json.loads((BUILT_IN / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words |= {f"Ġ{index}th": index for index in range(len(words), SHAPES[shape][-1])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2] not in SHAPES:
        sys.exit(__doc__)
    write(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
