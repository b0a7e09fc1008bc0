"""Adam on the kept weights of pruned layers, judged on steps that it does not train on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

Step = TypeVar("Step")
Weights = dict[nn.Module, Tensor]

HELD_OUT_EVERY = 8
WARM_UP = 0.05


@dataclass(frozen=True)
class Schedule:
    epochs: int
    rate: float
    """As a share of a layer's mean weight."""
    show: Callable[[int, int], None] = lambda done, total: None


def descend(
    layers: Sequence[nn.Module], error: Callable[[Weights, Step], Tensor], steps: Sequence[Step], schedule: Schedule
) -> tuple[float, float] | None:
    """Gives the held-out error before and after, and keeps the new weights only if it fell. One step is too few."""
    held_out, trained = steps[::HELD_OUT_EVERY], [step for number, step in enumerate(steps) if number % HELD_OUT_EVERY]
    if not trained:
        return None

    def judge(weights: Weights) -> float:
        return sum(float(error(weights, step)) for step in held_out) / len(held_out)

    masters = {layer: layer.weight.detach().to(torch.float32, copy=True).requires_grad_() for layer in layers}
    before, masks = judge(masters), [layer.weight != 0 for layer in layers]
    groups = [{"params": [own], "lr": schedule.rate * float(own.abs().mean())} for own in masters.values()]
    optimizer, generator = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-15), torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(trained), generator=generator) for _ in range(schedule.epochs)]).tolist()
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / (WARM_UP * len(order)), 1 - done / len(order))
    )
    for done, number in enumerate(order):
        schedule.show(done, len(order))
        with torch.enable_grad():
            slopes = torch.autograd.grad(error(masters, trained[number]), [*masters.values()], materialize_grads=True)
        for own, slope, mask in zip(masters.values(), slopes, masks, strict=True):
            own.grad = slope.where(mask, 0)
        optimizer.step()
        rates.step()
    tuned = {layer: own.to(layer.weight.dtype) for layer, own in masters.items()}
    after = judge(tuned)
    if after < before:
        for layer, weight in tuned.items():
            layer.weight.copy_(weight)
    return before, after
