"""Writes a Llama with random weights and LLaMA-2-7B's shape, to measure time and memory. It shows nothing of quality.

python benches/random_model.py FOLDER [BLOCKS]
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

BUILT_IN = Path(__file__).parent.parent / "host/assets/tiny-llama"
WIDTH, INNER, HEADS, VOCABULARY = 4096, 11008, 32, 32000


def shapes(blocks: int) -> dict[str, list[int]]:
    block = {f"self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"}
    block |= {"mlp.gate_proj": [INNER, WIDTH], "mlp.up_proj": [INNER, WIDTH], "mlp.down_proj": [WIDTH, INNER]}
    block |= {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
    ends = {"model.embed_tokens": [VOCABULARY, WIDTH], "lm_head": [VOCABULARY, WIDTH], "model.norm": [WIDTH]}
    parts = {f"model.layers.{index}.{name}": shape for index in range(blocks) for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in (ends | parts).items()}


def main(folder: Path, blocks: int) -> None:
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    # Each matrix is another stretch of one pool, which is far quicker than fresh numbers. The upper half is bf16.
    pool = (rng.standard_normal(VOCABULARY * WIDTH + (1 << 20), np.float32) * 0.02).view(np.uint16)[1::2].copy()
    ones = np.full(WIDTH, 0x3F80, np.uint16)
    header, tensors, end = {}, [], 0
    for name, shape in shapes(blocks).items():
        values = pool[rng.integers(1 << 20) :][: shape[0] * shape[1]] if len(shape) == 2 else ones
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + values.nbytes]}
        tensors.append(values)
        end += values.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *(values.data for values in tensors)])
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": HEADS, "vocab_size": VOCABULARY}
    config = {"model_type": "llama", "num_hidden_layers": blocks, "max_position_embeddings": 4096, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    shutil.copy(BUILT_IN / "tokenizer.json", folder)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) == 3 else 32)
