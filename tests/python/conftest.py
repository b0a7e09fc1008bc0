import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig

BUILT_IN = Path(__file__).parents[2] / "host/assets/tiny-llama"
TOKENIZER = Tokenizer.from_file(str(BUILT_IN / "tokenizer.json"))
STORIES = " ".join(json.loads(row)["text"] for row in (BUILT_IN / "stories.jsonl").read_text().splitlines()[-40:])
FOLDERS = sorted(Path(os.environ["TB_FAMILIES"]).iterdir()) if "TB_FAMILIES" in os.environ else []
each_family = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)

SPEC = importlib.util.spec_from_file_location("tiny_families", BUILT_IN.parents[2] / "tools/tiny_families.py")
FAMILIES = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(FAMILIES)


def load(folder, may_lack=()):
    """With every weight of the folder used, and none missing but those of some modules."""
    auto = FAMILIES.model_class(AutoConfig.from_pretrained(folder))
    model, found = auto.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    found["missing_keys"] = [name for name in found["missing_keys"] if not set(name.split(".")) & set(may_lack)]
    assert not any(found.values()), found
    return model.requires_grad_(False)


def assert_greedy(model, written, prompt):
    """Each token is transformers' favourite, or nearly tied with it."""
    ids = torch.tensor([TOKENIZER.encode(prompt).ids + written["token_ids"]])
    logits = model(ids).logits[0, written["prompt_tokens"] - 1 : -1]
    behind = logits.amax(1) - logits.gather(1, ids[0, written["prompt_tokens"] :, None])[:, 0]
    # A router's near-tie can change a whole token's logits.
    assert (behind > 0.08).sum() <= hasattr(model.config, "num_experts_per_tok")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("TB_REQUIRE_GPU") == "1" else pytest.skip)("there is no GPU")
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def quick(tmp_path):
    """The settings of a short job."""
    return {"output": tmp_path / "out", "calibration": BUILT_IN / "stories.jsonl", "samples": 8, "seq_len": 64}
