"""Pruning any PyTorch module in place, a layer at a time, on the inputs that the layers already pruned give it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._arrays import prune_layer
from ._bridge import call, floats
from ._convolution import as_rows, from_rows, prepare
from ._native import Device
from ._progress import LOG, Progress
from ._tracing import Tracer
from ._tuning import tune
from .errors import ModelError, UsageError

# Added to every input's energy, as a share of their mean.
FLOOR = 0.01


@dataclass(frozen=True)
class ModuleReport:
    """What `prune_module` did, by the names of the module's parts."""

    pruned: dict[str, float | None] = field(default_factory=dict)
    """In order, with the squared change of each layer's output over its squared output."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The layers that stay dense, with the reason."""
    tuned: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Blocks of convolutions, with their held-out error before and after. A tuning that did not help is undone."""
    fallbacks: list[tuple[str, str]] = field(default_factory=list)


def _is_transposed(layer: nn.Module) -> bool:
    """transformers' name for GPT-2's linear layers."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _obstacle(layer: nn.Module, group: int, owners: Counter[int]) -> str | None:
    weight = layer.weight
    if not isinstance(weight, nn.Parameter) or not weight.is_floating_point():
        return "its weight is computed or quantized"
    if owners[id(weight)] > 1:
        return "its weight is shared with another module"
    inputs = weight.shape[0 if _is_transposed(layer) else 1]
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


def _prune(tracer: Tracer, layer: nn.Module, sparsity: str, method: str) -> tuple[float | None, list[str]]:
    weight, is_convolution = layer.weight, isinstance(layer, nn.Conv2d)
    rows = floats(as_rows(weight) if is_convolution else weight.T if _is_transposed(layer) else weight, fresh=True)
    groups, width, tokens = layer.groups if is_convolution else 1, rows.shape[1], 0
    grams = rows.new_zeros(groups, width, width)

    def see(inputs: Tensor) -> None:
        nonlocal tokens
        flat, shape = prepare(layer, inputs) if is_convolution else (inputs.reshape(-1, width), None)
        parts = zip(grams, floats(flat).chunk(groups, 1), strict=True)
        tokens += [call(Device.add_to_gram, [gram, own], shape) for gram, own in parts][0]

    if method != "magnitude":
        tracer.watch(layer, see)
    wanted, damped = rows.clone(), grams.clone()
    if method != "wanda":
        # After a ReLU, a channel that is almost silent here can be loud elsewhere. This bounds its weights.
        diagonals = damped.diagonal(dim1=1, dim2=2)
        diagonals += FLOOR * diagonals.mean(1, keepdim=True)
    found = [
        call(Device.solve, [own, gram], tokens, sparsity, method)
        for own, gram in zip(rows.chunk(groups), damped, strict=True)
    ]
    largest = min(torch.finfo(weight.dtype).max, torch.finfo(rows.dtype).max)
    remarks = [remark for *_, own in found for remark in own]
    if rows.abs().max() > largest:
        remarks.append(f"some of its new weights were too large for {weight.dtype}, and were cut")
    rows.clamp_(-largest, largest)
    weight.copy_(from_rows(rows, weight) if is_convolution else rows.T if _is_transposed(layer) else rows)
    return _relative_error(rows, wanted, grams), list(dict.fromkeys(remarks))


def _blocks(tracer: Tracer, layers: list[nn.Module]) -> dict[nn.Module, list[nn.Conv2d]]:
    """The smallest parts that turn one tensor into one, and hold several of these convolutions."""
    blocks: dict[nn.Module, list[nn.Conv2d]] = {}
    free = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
    # A part finishes after all that it holds.
    for part in tracer.order:
        inside = set(part.modules())
        own = [layer for layer in free if layer in inside]
        if (
            len(own) > 1
            and tracer.plain[part]
            and all(calls[part] == 1 for calls in tracer.calls)
            and inside.isdisjoint(blocks)
        ):
            blocks[part] = own
    return blocks


def _dense_outputs(tracer: Tracer, block: nn.Module, dense: dict[nn.Module, Tensor]) -> list[Tensor]:
    sparse = {layer: layer.weight.clone() for layer in dense}
    for layer in dense:
        layer.weight.copy_(dense[layer])
    outputs = tracer.collect(block, output=True)
    for layer in dense:
        layer.weight.copy_(sparse[layer])
    return outputs


def prune_module(
    module: nn.Module,
    batches: Iterable[Any],
    sparsity: str = "2:4",
    *,
    method: str = "admm",
    exclude: str | Sequence[str] = (),
    epochs: int = 4,
    forward: Callable[[nn.Module, Any], object] | None = None,
    progress: bool | None = None,
) -> ModuleReport:
    """Prunes every `Linear` and `Conv2d` of a module in place, but those whose names match a glob of `exclude`.

    A batch is a tensor, a tuple of arguments or a dict of keywords; for anything else, `forward(module, batch)` runs
    it. Blocks of adjacent convolutions are then tuned together for some `epochs`; 0 turns that off. After a failure
    or Ctrl-C the module is as it was.
    """
    # The solver knows best which settings it takes.
    group = int(sparsity.partition(":")[2]) if sparsity.partition(":")[2].isdigit() else 1
    prune_layer(np.ones((1, min(group, 32))), np.eye(min(group, 32)), sparsity, method=method)
    names = {part: name for name, part in module.named_modules()}
    candidates = [part for part in names if isinstance(part, (nn.Linear, nn.Conv2d)) or _is_transposed(part)]
    globs, kept_batches = [exclude] if isinstance(exclude, str) else exclude, list(batches)
    if not candidates or not kept_batches or epochs < 0:
        raise UsageError("give a module with a Linear or a Conv2d, at least one batch, and epochs from 0 up")
    for glob in globs:
        if not any(fnmatchcase(names[layer], glob) for layer in candidates):
            raise UsageError(f"exclude {glob!r} matches no layer; write it like {names[candidates[0]]!r} or '*.fc'")

    modes, dense = {part: part.training for part in names}, dict[nn.Module, Tensor]()
    try:
        with torch.inference_mode(False), torch.no_grad(), Progress(progress) as shown:
            tracer, report = Tracer(module.eval(), kept_batches, forward), ModuleReport()
            owners = Counter(id(weight) for part in names for weight in part.parameters(recurse=False))
            for layer in candidates:
                reason = (
                    "it is excluded"
                    if any(fnmatchcase(names[layer], glob) for glob in globs)
                    else _obstacle(layer, group, owners)
                )
                if reason or layer not in tracer.order:
                    report.skipped[names[layer]] = reason or "its forward method is never called on these batches"
                elif not layer.weight.isfinite().all():
                    raise ModelError(f"{names[layer]}.weight holds NaN or infinity; load the model again")
            layers = tracer.in_order(layer for layer in candidates if names[layer] not in report.skipped)
            blocks = _blocks(tracer, layers) if epochs and method != "magnitude" else {}
            for done, layer in enumerate(layers):
                shown.update("pruning", done, len(layers))
                dense[layer] = layer.weight.to("cpu", copy=True)
                report.pruned[names[layer]], remarks = _prune(tracer, layer, sparsity, method)
                report.fallbacks.extend((names[layer], remark) for remark in remarks)
                for block in (block for block, own in blocks.items() if own[-1] is layer):
                    pairs = zip(tracer.collect(block), _dense_outputs(tracer, block, dense), strict=True)
                    if errors := tune(block, blocks[block], list(pairs), epochs):
                        report.tuned[names[block]] = errors
    except BaseException:
        for layer, weight in dense.items():
            layer.weight.data.copy_(weight)
        raise
    finally:
        for part, is_training in modes.items():
            part.training = is_training
    for name, why in [*report.skipped.items(), *report.fallbacks]:
        LOG.info("%s: %s", name, why)
    return report
