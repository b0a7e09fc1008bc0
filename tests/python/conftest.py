import json
import os
from pathlib import Path

import pytest
import torch

BUILT_IN = Path(__file__).parents[2] / "host/assets/tiny-llama"
STORIES = " ".join(json.loads(row)["text"] for row in (BUILT_IN / "stories.jsonl").read_text().splitlines()[-40:])
FOLDERS = sorted(Path(os.environ["TB_FAMILIES"]).iterdir()) if "TB_FAMILIES" in os.environ else []
each_family = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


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
