"""Running 2:4 layers inside PyTorch, from their packed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ._bridge import call
from ._native import Device
from ._packed import PackedLinear, with_zeros
from .errors import UsageError

STEP = 64


def _is_two_of_four(weight: Tensor) -> bool:
    return bool((weight.reshape(-1, 4) != 0).sum(1).max() <= 2)


def obstacle(linear: nn.Linear) -> str | None:
    if linear.in_features % STEP or not linear.weight.numel():
        return f"{STEP} does not divide its {linear.in_features} inputs"
    if not _is_two_of_four(linear.weight):
        return "it is not 2:4; prune it first"
    return None


class SparseLinear(PackedLinear):
    """A 2:4 `Linear` for inference. It holds 56% of the bytes of bfloat16 weights, and computes in that type."""

    values: Tensor
    indices: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        if reason := obstacle(linear):
            raise UsageError(f"this layer cannot be packed, because {reason}")
        words = linear.in_features // 16
        # A row of indices fills whole 16-byte pieces.
        for name, cols in (("values", 8 * words), ("indices", words + -words % 8)):
            zeros = linear.weight.new_zeros(self.out_features, cols, dtype=torch.int16)
            self.register_buffer(name, zeros, persistent=False)
        self._pack(linear.weight)

    def _pack(self, weight: Tensor) -> None:
        dense = weight.detach().to(self.values.device, torch.bfloat16).contiguous().clone()
        call(Device.compress, [dense, self.values.view(torch.bfloat16), self.indices[:, : self.in_features // 16]])

    def _multiply(self, rows: Tensor, out: Tensor) -> None:
        call(Device.linear, [rows, self.values.view(torch.bfloat16), self.indices[:, : self.in_features // 16], out])

    def dense_weight(self) -> Tensor:
        return with_zeros(self.values, self.indices[:, : self.in_features // 16])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        _, _, missing, _, errors = more
        # Version 0.3.0 saved the two buffers themselves.
        packed = [state.pop(prefix + name, None) for name in ("values", "indices")]
        if (weight := state.pop(prefix + "weight", None)) is not None:
            if weight.shape != (self.out_features, self.in_features) or not _is_two_of_four(weight):
                errors.append(f"{prefix}weight is not a 2:4 weight of this layer's shape")
            else:
                self._pack(weight)
        elif all(part is not None for part in packed):
            self.values.copy_(packed[0])
            self.indices.copy_(packed[1])
        else:
            missing.append(prefix + "weight")
        super()._load_from_state_dict(state, prefix, *more)
