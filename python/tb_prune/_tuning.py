"""Tuning adjacent convolutions together, so that their block gives what the dense one gave."""

from functools import partial

import torch
from torch import Tensor, nn

from ._convolution import as_rows, convolve, from_rows

# As a share of a layer's mean weight.
RATE = 0.03
SAMPLES_IN_STEP = 8
HELD_OUT_EVERY = 8


def _error(block: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return (block(inputs.clone()).float() - targets).square().sum() / targets.float().square().sum().clamp_min(1e-30)


def tune(
    block: nn.Module, layers: list[nn.Conv2d], batches: list[tuple[Tensor, Tensor]], epochs: int
) -> tuple[float, float] | None:
    """Gives the error on held-out samples before and after, and keeps the new weights only if it fell."""
    steps = [step for pair in batches for step in zip(*(own.split(SAMPLES_IN_STEP) for own in pair), strict=True)]
    held_out, trained = steps[::HELD_OUT_EVERY], [step for number, step in enumerate(steps) if number % HELD_OUT_EVERY]
    if not trained:
        return None
    before, originals = (
        sum(float(_error(block, *step)) for step in held_out),
        [layer.weight.clone() for layer in layers],
    )
    weights = [as_rows(layer.weight).float().clone().requires_grad_() for layer in layers]
    masks, generator = [rows != 0 for rows in weights], torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam(
        [{"params": [rows], "lr": RATE * float(rows.abs().mean())} for rows in weights], betas=(0.9, 0.95), eps=1e-15
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (epochs * len(trained)))
    overridden = [vars(layer).get("forward") for layer in layers]
    try:
        for layer, rows in zip(layers, weights, strict=True):
            layer.forward = partial(convolve, layer, rows)
        for _ in range(epochs):
            for number in torch.randperm(len(trained), generator=generator):
                with torch.enable_grad():
                    slopes = torch.autograd.grad(_error(block, *trained[number]), weights, materialize_grads=True)
                for rows, slope, mask in zip(weights, slopes, masks, strict=True):
                    rows.grad = slope * mask
                optimizer.step()
                schedule.step()
    finally:
        for layer, forward in zip(layers, overridden, strict=True):
            vars(layer).pop("forward", None)
            vars(layer).update({"forward": forward} if forward else {})
    for layer, rows in zip(layers, weights, strict=True):
        layer.weight.copy_(from_rows(rows, layer.weight))
    after = sum(float(_error(block, *step)) for step in held_out)
    if not after < before:
        for layer, original in zip(layers, originals, strict=True):
            layer.weight.copy_(original)
    return before / len(held_out), after / len(held_out)
