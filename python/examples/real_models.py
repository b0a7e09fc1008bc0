"""Prunes ResNet-18 and BERT with `prune_module`, and compares them with the dense models on held-out inputs.

python python/examples/real_models.py resnet
python python/examples/real_models.py bert CALIBRATION.jsonl HELD_OUT.jsonl

Needs timm and scikit-image, whose photographs are the images, or transformers.
"""

import copy
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tb_prune
import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# No photograph is in both.
CALIBRATION = ["astronaut.png", "coffee.png", "motorcycle_left.png", "ihc.png", "camera.png", "grass.png"]
HELD_OUT = ["chelsea.png", "rocket.jpg", "coins.png", "brick.png"]


def compare(
    dense: nn.Module, batches: list[Any], outputs: Callable[[nn.Module], Tensor], ways: list[dict[str, Any]]
) -> None:
    with torch.no_grad():
        wanted = outputs(dense.eval().to(DEVICE))
        for settings in ways:
            pruned, start = copy.deepcopy(dense), time.perf_counter()
            report = tb_prune.prune_module(pruned, batches, **settings)
            seconds, found = time.perf_counter() - start, outputs(pruned)
            error, agreement = (
                (found - wanted).norm() / wanted.norm(),
                (found.argmax(-1) == wanted.argmax(-1)).float().mean(),
            )
            print(
                f"{settings}: error {error:.3f}, top-1 {agreement:.1%}, {len(report.pruned)} layers, {seconds:.0f} s",
                flush=True,
            )
    print(f"skipped: {report.skipped}")


def centered(logits: Tensor) -> Tensor:
    """A shift of all logits changes no prediction, and would hide the error."""
    return logits - logits.mean(-1, keepdim=True)


def resnet() -> None:
    import skimage
    import timm
    from PIL import Image
    from torchvision import transforms

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    normalize = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    crop = transforms.Compose([transforms.RandomResizedCrop(160, (0.1, 1)), transforms.ToTensor(), normalize])

    def crops(names: list[str], count: int) -> Tensor:
        photographs = [Image.open(Path(skimage.__file__).parent / "data" / name).convert("RGB") for name in names]
        return torch.stack([crop(photographs[number % len(names)]) for number in range(count)]).to(DEVICE)

    batches, held_out = list(crops(CALIBRATION, 128).split(16)), crops(HELD_OUT, 64)
    compare(model, batches, lambda own: centered(own(held_out)), [{"method": "magnitude"}, {"epochs": 0}, {}])


def bert(calibration: str, held_out: str) -> None:
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    name = "google-bert/bert-base-uncased"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def masked(path: str, count: int) -> Tensor:
        rows = (json.loads(line)["text"] for line in Path(path).read_text().split("\n") if line)
        long = [row for row in rows if len(row.split()) > 128][:count]
        ids = tokenizer(long, truncation=True, max_length=128, return_tensors="pt").input_ids.to(DEVICE)
        ids[:, 4:-1:7] = tokenizer.mask_token_id
        return ids

    batches, ids = list(masked(calibration, 64).split(16)), masked(held_out, 32)
    model = AutoModelForMaskedLM.from_pretrained(name)
    compare(model, batches, lambda own: centered(own(ids).logits[:, 4:-1:7]), [{"method": "magnitude"}, {}])


if __name__ == "__main__":
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["resnet"]:
            resnet()
        case ["bert", calibration, held_out]:
            bert(calibration, held_out)
        case _:
            sys.exit(__doc__)
