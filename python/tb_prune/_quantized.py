"""Running quantized layers inside PyTorch, from their codes."""

from typing import Any

import torch
from torch import Tensor, nn

from ._bridge import call
from ._native import Device
from ._packed import PackedLinear, with_zeros


class QuantizedLinear(PackedLinear):
    """A `Linear` whose weights stay in 4 or 8 bits, with bfloat16 inputs. `sparsify` makes it from a stored result."""

    codes: Tensor
    indices: Tensor
    scales: Tensor

    def __init__(self, linear: nn.Linear, weights: str, parts: list[bytes]) -> None:
        super().__init__(linear)
        self.weights, self._cols = weights, {}
        for name, part in zip(("codes", "indices", "scales"), parts, strict=True):
            words = torch.frombuffer(bytearray(part), dtype=torch.int16) if part else torch.empty(0, dtype=torch.int16)
            cols = self._cols[name] = len(words) // self.out_features
            # Each row fills whole 16-byte pieces.
            padded = nn.functional.pad(words.view(self.out_features, cols), (0, -cols % 8))
            self.register_buffer(name, padded.to(linear.weight.device), persistent=False)

    def _matrices(self) -> list[Tensor]:
        """The codes, the scales and any indices, in the kernels' types."""
        codes, indices, scales = (getattr(self, name)[:, :cols] for name, cols in self._cols.items())
        return [codes.view(torch.int32), scales.view(torch.bfloat16), *([indices] if indices.numel() else [])]

    def _multiply(self, rows: Tensor, out: Tensor) -> None:
        call(lambda device, *given: device.quantized_linear(given, self.weights), [rows, out, *self._matrices()])

    def dense_weight(self) -> Tensor:
        codes, scales, *indices = self._matrices()
        values = scales.new_empty(self.out_features, self.in_features >> len(indices))
        call(Device.decompress, [codes, scales, values], self.weights)
        return with_zeros(values, *indices) if indices else values.cpu()

    def _equals(self, weight: Tensor) -> bool:
        """Apart from the roundings that a weight has been through."""
        own, other = self.dense_weight(), weight.detach().to("cpu", torch.bfloat16)
        return bool(own.shape == other.shape and torch.allclose(own, other, rtol=2**-6, atol=2**-24))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        _, _, missing, _, errors = more
        if (weight := state.pop(prefix + "weight", None)) is None:
            missing.append(prefix + "weight")
        elif not self._equals(weight):
            errors.append(f"{prefix}weight differs from this layer's quantized weights; load it before sparsify")
        super()._load_from_state_dict(state, prefix, *more)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weights={'2:4 ' if self.indices.numel() else ''}{self.weights}"
