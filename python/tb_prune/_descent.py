"""Adam on the kept weights of pruned layers, judged on steps that it does not train on."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

Step = TypeVar("Step")
Weights = dict[nn.Module, Tensor]

HELD_OUT_EVERY = 8
WARM_UP = 0.05


def descend(
    rates: dict[nn.Module, float],
    error: Callable[[Weights, Step], Tensor],
    steps: Sequence[Step],
    epochs: int,
    show: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[float, float] | None:
    """Tunes some layers, each at a peak rate that is a share of its mean weight.

    Gives the held-out error before and after, and keeps the new weights only if it fell. One step is too few.
    """
    held_out, trained = steps[::HELD_OUT_EVERY], [step for number, step in enumerate(steps) if number % HELD_OUT_EVERY]
    if not trained:
        return None

    def judge(weights: Weights) -> float:
        return sum(float(error(weights, step)) for step in held_out) / len(held_out)

    masters = {layer: layer.weight.detach().to(torch.float32, copy=True).requires_grad_() for layer in rates}
    before, masks = judge(masters), [layer.weight != 0 for layer in rates]
    groups = [{"params": [own], "lr": rates[layer] * float(own.abs().mean())} for layer, own in masters.items()]
    optimizer, generator = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-15), torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(trained), generator=generator) for _ in range(epochs)]).tolist()
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / (WARM_UP * len(order)), 1 - done / len(order))
    )
    for done, number in enumerate(order):
        show(done, len(order))
        with torch.enable_grad():
            slopes = torch.autograd.grad(error(masters, trained[number]), [*masters.values()], materialize_grads=True)
        for own, slope, mask in zip(masters.values(), slopes, masks, strict=True):
            own.grad = slope.where(mask, 0)
        optimizer.step()
        schedule.step()
    tuned = {layer: own.to(layer.weight.dtype) for layer, own in masters.items()}
    after = judge(tuned)
    if after < before:
        for layer, weight in tuned.items():
            layer.weight.copy_(weight)
    return before, after
