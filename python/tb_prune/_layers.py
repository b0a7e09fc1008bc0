"""Pruning one layer of a module, on the inputs that the module gives it."""

from collections import Counter

import torch
from torch import Tensor, nn

from ._bridge import call, floats
from ._convolution import as_rows, from_rows, prepare
from ._native import Device
from ._tracing import Tracer

# Added to every input's energy, as a share of their mean.
FLOOR = 0.01
# More than both changes the statistics little, and each layer's pass costs as much as the module up to it.
ENOUGH_CALLS, ENOUGH_TOKENS_AN_INPUT = 32, 128


def is_transposed(layer: nn.Module) -> bool:
    """transformers' name for GPT-2's linear layers."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def obstacle(layer: nn.Module, group: int, owners: Counter[int]) -> str | None:
    weight = layer.weight
    if not isinstance(weight, nn.Parameter) or not weight.is_floating_point():
        return "its weight is computed or quantized"
    if owners[id(weight)] > 1:
        return "its weight is shared with another module"
    inputs = weight.shape[0 if is_transposed(layer) else 1]
    if inputs % group or not weight.numel():
        return (
            f"{group} does not divide the {inputs} input channels of its filters"
            if weight.ndim == 4
            else f"{group} does not divide its {inputs} inputs"
        )
    return None


def _relative_error(rows: Tensor, wanted: Tensor, lower: Tensor) -> float | None:
    """From the lower triangles of the groups' Gram matrices."""
    grams, shape = lower.tril() + lower.tril(-1).mT, (len(lower), -1, rows.shape[1])
    error, whole = (((own.view(shape) @ grams) * own.view(shape)).sum() for own in (rows - wanted, wanted))
    return float(error / whole) if (error / whole).isfinite() else None


def prune_in_place(tracer: Tracer, layer: nn.Module, sparsity: str, method: str) -> tuple[float | None, list[str]]:
    """Gives its relative error, and what did not go as usual."""
    weight, is_convolution = layer.weight, isinstance(layer, nn.Conv2d)
    rows = floats(as_rows(weight) if is_convolution else weight.T if is_transposed(layer) else weight, fresh=True)
    error, remarks = _solve(tracer, layer, rows, sparsity, method)
    largest = min(torch.finfo(weight.dtype).max, torch.finfo(rows.dtype).max)
    if rows.abs().max() > largest:
        remarks.append(f"some of its new weights were too large for {weight.dtype}, and were cut")
    rows.clamp_(-largest, largest)
    weight.copy_(from_rows(rows, weight) if is_convolution else rows.T if is_transposed(layer) else rows)
    return error, remarks


def _solve(
    tracer: Tracer, layer: nn.Module, rows: Tensor, sparsity: str, method: str
) -> tuple[float | None, list[str]]:
    """Prunes a layer's rows in place."""
    if method == "magnitude":
        call(Device.keep_largest, [rows, rows.clone()], sparsity)
        return None, []
    is_convolution = isinstance(layer, nn.Conv2d)
    groups, width, tokens = layer.groups if is_convolution else 1, rows.shape[1], list[int]()
    grams = rows.new_zeros(groups, width, width)

    def see(inputs: Tensor) -> None:
        flat, shape = prepare(layer, inputs) if is_convolution else (inputs.reshape(-1, width), None)
        parts = zip(grams, floats(flat).chunk(groups, 1), strict=True)
        tokens.append([call(Device.add_to_gram, [gram, own], shape) for gram, own in parts][0])

    tracer.watch(
        layer, see, has_enough=lambda: len(tokens) >= ENOUGH_CALLS and sum(tokens) >= ENOUGH_TOKENS_AN_INPUT * width
    )
    wanted, damped = rows.clone(), grams.clone()
    if method != "wanda":
        # After a ReLU, a channel that is almost silent here can be loud elsewhere. This bounds its weights.
        diagonals = damped.diagonal(dim1=1, dim2=2)
        diagonals += FLOOR * diagonals.mean(1, keepdim=True)
    found = [
        call(Device.solve, [own, gram], sum(tokens), sparsity, method)
        for own, gram in zip(rows.chunk(groups), damped, strict=True)
    ]
    return _relative_error(rows, wanted, grams), list(dict.fromkeys(remark for *_, own in found for remark in own))
