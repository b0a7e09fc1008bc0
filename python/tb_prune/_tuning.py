"""Tuning adjacent convolutions together, so that their block gives what the dense one gave."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ._convolution import as_rows, convolve
from ._descent import Weights, descend
from ._tracing import Tracer, swapped

RATE = 0.03
SAMPLES_IN_STEP = 8
# A block's inputs and targets are all in memory at once.
MOST_SAMPLES = 512


def find_blocks(tracer: Tracer, layers: list[nn.Module]) -> dict[nn.Module, list[nn.Conv2d]]:
    """The smallest parts that turn one tensor into one, and hold several of these convolutions."""
    blocks: dict[nn.Module, list[nn.Conv2d]] = {}
    convolutions = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
    # A part finishes after all that it holds.
    for part in tracer.order:
        inside = set(part.modules())
        own = [layer for layer in convolutions if layer in inside]
        is_simple = tracer.plain[part] and all(calls[part] == 1 for calls in tracer.calls)
        if len(own) > 1 and is_simple and inside.isdisjoint(blocks):
            blocks[part] = own
    return blocks


@contextlib.contextmanager
def _as_products(weights: Weights) -> Iterator[None]:
    overridden = [vars(layer).get("forward") for layer in weights]
    try:
        for layer, weight in weights.items():
            layer.forward = partial(convolve, layer, as_rows(weight))
        yield
    finally:
        for layer, forward in zip(weights, overridden, strict=True):
            vars(layer).pop("forward", None)
            vars(layer).update({"forward": forward} if forward else {})


def tune_block(
    tracer: Tracer, block: nn.Module, layers: list[nn.Conv2d], dense: Weights, epochs: int
) -> tuple[float, float] | None:
    """Its input is the sparse module's, and its target the dense module's. Answers as `descend` does."""
    with swapped(dense):
        targets = tracer.collect(block, MOST_SAMPLES, output=True)
    pairs = zip(tracer.collect(block, MOST_SAMPLES), targets, strict=False)
    steps = [step for pair in pairs for step in zip(*(own.split(SAMPLES_IN_STEP) for own in pair), strict=False)]

    def error(weights: Weights, step: tuple[Tensor, ...]) -> Tensor:
        # It is judged by the layers' own code, which a subclass may have changed.
        with _as_products(weights) if torch.is_grad_enabled() else swapped(weights):
            found, wanted = block(step[0].clone()).float(), step[1].float()
        return (found - wanted).square().sum() / wanted.square().sum().clamp_min(1e-30)

    return descend(dict.fromkeys(layers, RATE), error, steps, epochs)
