"""Pruning any PyTorch module in place, a layer at a time, on the inputs that the layers already pruned give it."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._arrays import prune_layer
from ._distilling import distil
from ._layers import is_transposed, obstacle, prune_in_place
from ._progress import LOG, Progress
from ._tracing import Tracer
from ._tuning import find_blocks, tune_block
from .errors import ModelError, UsageError


@dataclass(frozen=True)
class ModuleReport:
    """What `prune_module` did, by the names of the module's parts."""

    pruned: dict[str, float | None] = field(default_factory=dict)
    """In order, with the squared change of each layer's output over its squared output, before any tuning."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The layers that stay dense, with the reason."""
    tuned: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Blocks of convolutions and the whole module, whose name is empty, with their held-out error before and after.
    A tuning that did not help is undone."""
    fallbacks: list[tuple[str, str]] = field(default_factory=list)


def _repair(report: ModuleReport, name: str, tune: Callable[[], tuple[float, float] | None]) -> None:
    """A module need not be one that PyTorch can train, or have the memory to."""
    try:
        if errors := tune():
            report.tuned[name] = errors
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        report.fallbacks.append((name, f"it was not tuned, because PyTorch failed: {first_line}"))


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
    it, and gives the outputs that matter. With the default method, blocks of adjacent convolutions and at last all
    layers are tuned together for some `epochs`; 0 turns that off. After a failure or Ctrl-C the module is as it was.
    """
    # The solver knows best which settings it takes.
    group = int(sparsity.partition(":")[2]) if sparsity.partition(":")[2].isdigit() else 1
    prune_layer(np.ones((1, min(group, 32))), np.eye(min(group, 32)), sparsity, method=method)
    method, names = method.lower(), {part: name for name, part in module.named_modules()}
    candidates = [part for part in names if isinstance(part, (nn.Linear, nn.Conv2d)) or is_transposed(part)]
    globs, kept_batches = [exclude] if isinstance(exclude, str) else exclude, list(batches)
    if not candidates or not kept_batches or epochs < 0:
        raise UsageError("give a module with a Linear or a Conv2d, at least one batch, and epochs from 0 up")
    # Some steps take only the first batches, and those should be like the rest.
    random.Random(0).shuffle(kept_batches)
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
                    else obstacle(layer, group, owners)
                )
                if reason or layer not in tracer.order:
                    report.skipped[names[layer]] = reason or "its forward method is never called on these batches"
                elif not layer.weight.isfinite().all():
                    raise ModelError(f"{names[layer]}.weight holds NaN or infinity; load the model again")
            layers = tracer.in_order(layer for layer in candidates if names[layer] not in report.skipped)
            tunes = epochs > 0 and method == "admm"
            blocks = find_blocks(tracer, layers) if tunes else {}
            for done, layer in enumerate(layers):
                shown.update("pruning", done, len(layers))
                dense[layer] = layer.weight.to("cpu", copy=True)
                report.pruned[names[layer]], remarks = prune_in_place(tracer, layer, sparsity, method)
                report.fallbacks.extend((names[layer], remark) for remark in remarks)
                for block in (block for block, own in blocks.items() if own[-1] is layer):
                    _repair(report, names[block], partial(tune_block, tracer, block, blocks[block], dense, epochs))
            if tunes and len(layers) > 1:
                _repair(report, "", partial(distil, tracer, dense, epochs, partial(shown.update, "tuning")))
    except BaseException:
        for layer, weight in dense.items():
            layer.weight.data.copy_(weight)
        raise
    finally:
        for part, is_training in modes.items():
            part.training = is_training
    for name, why in [*report.skipped.items(), *report.fallbacks]:
        LOG.info("%s: %s", name or "the module", why)
    return report
