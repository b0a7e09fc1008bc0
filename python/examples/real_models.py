"""Prunes ResNet-18 and BERT with `prune_module`, and compares them with the dense models on held-out inputs.

python python/examples/real_models.py resnet
python python/examples/real_models.py bert CALIBRATION.jsonl HELD_OUT.jsonl

Needs timm and scikit-image, whose photographs are the images, or transformers. Each takes minutes on a GPU.
"""

import copy
import json
import random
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
CALIBRATION += ["hubble_deep_field.jpg", "gravel.png", "clock_motion.png", "page.png"]
HELD_OUT = ["chelsea.png", "rocket.jpg", "coins.png", "brick.png"]


def compare(
    dense: nn.Module, batches: list[Tensor], held_out: Tensor, logits: Callable[[nn.Module, Tensor], Tensor]
) -> None:
    ways: dict[str, dict[str, Any]] = {"magnitude": {"method": "magnitude"}, "untuned": {"epochs": 0}, "default": {}}
    with torch.no_grad():
        wanted = centered(logits(dense.eval().to(DEVICE), held_out))
        for name, settings in ways.items():
            pruned, start = copy.deepcopy(dense), time.perf_counter()
            report = tb_prune.prune_module(pruned, batches, forward=logits, **settings)
            seconds, found = time.perf_counter() - start, centered(logits(pruned, held_out))
            error = (found - wanted).norm() / wanted.norm()
            agreement = (found.argmax(-1) == wanted.argmax(-1)).float().mean()
            print(f"{name}: error {error:.3f}, top-1 {agreement:.1%}, {seconds:.0f} s", flush=True)
    print(f"{len(report.pruned)} layers pruned; skipped: {report.skipped}; fallbacks: {report.fallbacks}")


def centered(logits: Tensor) -> Tensor:
    """A shift of all logits changes no prediction, and would hide the error."""
    return logits - logits.mean(-1, keepdim=True)


def uniform(low: float, high: float, *shape: int) -> Tensor:
    return (low + (high - low) * torch.rand(shape)).to(DEVICE)


def crops(names: list[str], count: int) -> Tensor:
    """Of a tenth to all of a photograph, 160 pixels square."""
    import skimage

    photographs = [
        torch.tensor(skimage.io.imread(Path(skimage.data.data_dir) / name), device=DEVICE) / 255 for name in names
    ]
    parts = []
    for number in range(count):
        whole = torch.atleast_3d(photographs[number % len(names)]).permute(2, 0, 1).expand(3, -1, -1)
        area, aspect = random.uniform(0.1, 1) * whole[0].numel(), (4 / 3) ** random.uniform(-1, 1)
        sides = zip(whole.shape[1:], (area / aspect, area * aspect), strict=True)
        for axis, (side, square) in enumerate(sides, 1):
            length = min(side, int(square**0.5))
            whole = whole.narrow(axis, random.randint(0, side - length), length)
        parts.append(nn.functional.interpolate(whole[None], (160, 160), mode="bilinear", antialias=True))
    return torch.cat(parts)


def varied(images: Tensor) -> Tensor:
    """Turns, zooms, colours and pieces together crops, so that a few photographs stand for many."""
    count = len(images)
    angle, zoom = uniform(-3.15, 3.15, count) * uniform(0, 1, count).round(), uniform(-1.2, 0.7, count).exp()
    cos, sin, mirror = zoom * angle.cos(), zoom * angle.sin(), uniform(-1, 1, count).sign()
    moves = torch.stack(
        [mirror * cos, -sin, uniform(-0.5, 0.5, count), mirror * sin, cos, uniform(-0.5, 0.5, count)], 1
    )
    grid = nn.functional.affine_grid(moves.view(count, 2, 3), list(images.shape), align_corners=False)
    images = nn.functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    mixing = torch.eye(3, device=DEVICE) + uniform(-0.6, 0.6, count, 3, 3) * uniform(0, 1, count, 1, 1)
    images = torch.einsum("nij,njhw->nihw", mixing, images - 0.5) * uniform(0.5, 1.3, count, 1, 1, 1)
    images = images + uniform(0.3, 0.7, count, 1, 1, 1)
    blobs = nn.functional.interpolate(uniform(-1, 1, count, 1, 4, 4), images.shape[2:], mode="bicubic")
    images = images.lerp(images.roll(1, 0), ((blobs - uniform(0, 1, count, 1, 1, 1)) * 30).sigmoid())
    return images.lerp(images.mean(1, keepdim=True), (uniform(0, 1, count, 1, 1, 1) < 0.2).float()).clamp(0, 1)


def resnet() -> None:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    mean, spread = (torch.tensor(model.pretrained_cfg[key], device=DEVICE).view(3, 1, 1) for key in ("mean", "std"))
    held_out = (crops(HELD_OUT, 256) - mean) / spread
    batches = [(varied(own) - mean) / spread for own in crops(CALIBRATION, 16384).split(32)]
    compare(model, batches, held_out, lambda own, images: own(images))


def bert(calibration: str, held_out: str) -> None:
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    name = "google-bert/bert-base-uncased"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def masked(path: str, count: int) -> Tensor:
        rows = [json.loads(line)["text"] for line in Path(path).read_text().split("\n") if line]
        text = torch.tensor([token for row in tokenizer(rows, add_special_tokens=False).input_ids for token in row])
        starts = torch.randint(len(text) - 128, (count, 1))
        ids = text[starts + torch.arange(128)].to(DEVICE)
        ids[:, 0], ids[:, 4:-1:7], ids[:, -1] = tokenizer.cls_token_id, tokenizer.mask_token_id, tokenizer.sep_token_id
        return ids

    model, batches = AutoModelForMaskedLM.from_pretrained(name), list(masked(calibration, 16384).split(32))
    compare(model, batches, masked(held_out, 128), lambda own, ids: own(ids).logits[:, 4:-1:7])


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    match sys.argv[1:]:
        case ["resnet"]:
            resnet()
        case ["bert", calibration, held_out]:
            bert(calibration, held_out)
        case _:
            sys.exit(__doc__)
