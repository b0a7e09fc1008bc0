"""Writes PyTorch's gradients of the built-in model, which the tests compare ours with.

python tools/pytorch_gradients.py tests/fixtures/pytorch-gradients.safetensors
"""

import json
import sys
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_score import BUILT_IN

WINDOWS, WINDOW = 2, 100


def main(path: str) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(BUILT_IN, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(BUILT_IN)
    stories = [json.loads(row)["text"] for row in (BUILT_IN / "stories.jsonl").read_text().splitlines()[:4]]
    tokens = torch.tensor(tokenizer(" ".join(stories)).input_ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
    summed_loss = model(tokens, labels=tokens).loss * WINDOWS * (WINDOW - 1)
    summed_loss.backward()
    gradients = {name: weight.grad.bfloat16() for name, weight in model.named_parameters()}
    save_file(gradients | {"tokens": tokens.int()}, path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
