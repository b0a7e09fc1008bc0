"""Watching a module's parts while batches go through it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


class _Enough(BaseException):
    """Ends a forward pass. A model's own `except Exception` must not catch it."""


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


@contextlib.contextmanager
def swapped(weights: dict[nn.Module, Tensor]) -> Iterator[None]:
    """Has layers compute with other tensors for a while, which may take gradients."""
    originals = {layer: layer.weight for layer in weights}
    try:
        for layer, weight in weights.items():
            layer._parameters["weight"] = weight.to(originals[layer])
        yield
    finally:
        for layer, weight in originals.items():
            layer._parameters["weight"] = weight


@dataclass
class Tracer:
    """Runs a module once on all batches, to learn how often each part is called and in what order they finish."""

    module: nn.Module
    batches: list[Any]
    forward: Callable[[nn.Module, Any], object] | None
    order: dict[nn.Module, None] = field(default_factory=dict)
    calls: list[Counter[nn.Module]] = field(default_factory=list)
    plain: dict[nn.Module, bool] = field(default_factory=dict)
    """Whether a part always takes one tensor and gives one."""

    def __post_init__(self) -> None:
        def note(part: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], out: Any) -> None:
            self.order.setdefault(part)
            self.calls[-1][part] += 1
            is_plain = (
                len(arguments) == 1 and not keywords and all(isinstance(own, Tensor) for own in (*arguments, out))
            )
            self.plain[part] = self.plain.get(part, True) and is_plain

        with contextlib.ExitStack() as hooks:
            for part in self.module.modules():
                hooks.enter_context(part.register_forward_hook(note, with_kwargs=True))
            for batch in self.batches:
                self.calls.append(Counter())
                self.run(batch)

    def run(self, batch: Any) -> object:
        device = next(self.module.parameters()).device
        if self.forward is not None:
            return self.forward(self.module, batch)
        if isinstance(batch, Mapping):
            return self.module(**{key: _moved(value, device) for key, value in batch.items()})
        arguments = batch if isinstance(batch, (tuple, list)) else [batch]
        return self.module(*(_moved(value, device) for value in arguments))

    def watch(
        self,
        part: nn.Module,
        see: Callable[[Tensor], object],
        *,
        output: bool = False,
        has_enough: Callable[[], bool] = lambda: False,
    ) -> None:
        """Shows each input of a part, or each output. A pass goes no further than the part's last call."""
        left = 0

        def hook(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], *out: Tensor) -> None:
            nonlocal left
            see(next(iter((*out, *arguments, *keywords.values()))))
            left -= 1
            if left == 0:
                raise _Enough

        register = part.register_forward_hook if output else part.register_forward_pre_hook
        with register(hook, with_kwargs=True):
            for batch, calls in zip(self.batches, self.calls, strict=True):
                # A router may decide otherwise once layers before it are pruned, so a part may come where it did not.
                left = calls[part]
                with contextlib.suppress(_Enough):
                    self.run(batch)
                if has_enough():
                    return

    def collect(self, part: nn.Module, samples: int, *, output: bool = False) -> list[Tensor]:
        """Of as many batches as have so many samples."""
        seen: list[Tensor] = []
        self.watch(
            part, lambda own: seen.append(own.clone()), output=output, has_enough=lambda: sum(map(len, seen)) >= samples
        )
        return seen

    def in_order(self, parts: Iterable[nn.Module]) -> list[nn.Module]:
        wanted = set(parts)
        return [part for part in self.order if part in wanted]
