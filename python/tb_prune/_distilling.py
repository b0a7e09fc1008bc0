"""Tuning all pruned layers together, so that the whole module gives what the dense one gave."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._descent import Weights, descend
from ._tracing import Tracer, swapped

LINEAR_RATE, CONVOLUTION_RATE = 0.025, 0.01
# How much the layers' inputs count beside the module's outputs. They keep a little data from being learnt by heart.
INNER_WEIGHT = 10.0


def _float_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = list(vars(value).values())
    return [tensor for part in value for tensor in _float_tensors(part)] if isinstance(value, (tuple, list)) else []


def _observe(tracer: Tracer, weights: Weights, batch: Any) -> list[dict[object, Tensor]]:
    """The module's outputs, and each layer's first input."""
    inputs: dict[object, Tensor] = {}

    def note(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if layer not in inputs:
            inputs[layer] = next(iter((*arguments, *keywords.values()))).clone()

    with swapped(weights), contextlib.ExitStack() as hooks:
        for layer in weights:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        return [dict(enumerate(_float_tensors(tracer.run(batch)))), inputs]


def _mean_error(found: dict[object, Tensor], wanted: dict[object, Tensor]) -> Tensor:
    errors = []
    for key, own in found.items():
        # A router may share out its tokens otherwise, one number has no spread, and masked logits are infinite.
        if key in wanted and wanted[key].shape == own.shape and own.numel() > 1:
            own, theirs = (side.float().nan_to_num(torch.nan, 0, 0) for side in (own, wanted[key]))
            errors.append(nn.functional.mse_loss(own, theirs) / theirs.var().clamp_min(1e-30))
    return torch.stack(errors).mean() if errors else torch.zeros(())


def distil(tracer: Tracer, dense: Weights, epochs: int, show: Callable[[int, int], None]) -> tuple[float, float] | None:
    """Answers as `descend` does."""
    teacher = {layer: weight.to(layer.weight.device) for layer, weight in dense.items()}

    def error(weights: Weights, batch: Any) -> Tensor:
        with torch.no_grad():
            wanted = _observe(tracer, teacher, batch)
        outer, inner = map(_mean_error, _observe(tracer, weights, batch), wanted)
        return outer + INNER_WEIGHT * inner

    rates = {layer: CONVOLUTION_RATE if isinstance(layer, nn.Conv2d) else LINEAR_RATE for layer in dense}
    return descend(rates, error, tracer.batches, epochs, show)
