"""Scores a model with transformers, in f32 and by the protocol of `tb-prune eval`, as an independent check.

python tools/transformers_score.py TEXT.jsonl MODEL... [--windows N]
python tools/transformers_score.py --fixture > tests/fixtures/transformers-scores.json
"""

import argparse
import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BUILT_IN = Path(__file__).parent.parent / "host/assets/tiny-llama"
LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIG_EDITS: list[dict[str, Any]] = [
    {},
    {"rms_norm_eps": 0.01},
    {"rope_parameters": None, "rope_theta": 500.0},
    {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0}},
    {"rope_parameters": None, "rope_theta": 10000.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
]


def perplexity(folder: str, text: Path, most_windows: int | None) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    rows = [json.loads(line)["text"] for line in text.read_text(encoding="utf-8").split("\n") if line.strip()]
    tokens = torch.tensor(tokenizer("\n\n".join(rows), verbose=False).input_ids, device=device)
    length = min(2048, model.config.max_position_embeddings)
    windows = tokens[: len(tokens) // length * length].view(-1, 1, length)[:most_windows]
    model.to(device)
    with torch.no_grad():
        return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / len(windows))


def score_with(edit: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(BUILT_IN, folder, dirs_exist_ok=True)
        config = json.loads((BUILT_IN / "config.json").read_text()) | edit
        kept = {key: value for key, value in config.items() if value is not None}
        Path(folder, "config.json").write_text(json.dumps(kept))
        return {"config": edit, "perplexity": perplexity(folder, BUILT_IN / "stories.jsonl", 24)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--windows", type=int)
    parser.add_argument("--fixture", action="store_true", help="score the built-in model under several configs")
    arguments = parser.parse_args()
    if arguments.fixture:
        print(json.dumps([score_with(edit) for edit in CONFIG_EDITS], indent=2))
    for model in arguments.models:
        print(f"{model}: {perplexity(model, arguments.text, arguments.windows):.3f}")


if __name__ == "__main__":
    main()
