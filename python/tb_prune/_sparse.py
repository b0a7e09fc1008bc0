"""Running 2:4 layers inside PyTorch, from their packed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ._bridge import call
from ._native import Device
from .errors import UsageError

STEP = 64


def _obstacle(linear: nn.Linear) -> str | None:
    if linear.in_features % STEP or not linear.weight.numel():
        return f"{STEP} does not divide its {linear.in_features} inputs"
    if (linear.weight.reshape(-1, 4) != 0).sum(1).max() > 2:
        return "it is not 2:4; prune it first"
    return None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, inputs: Tensor, layer: "SparseLinear") -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).bfloat16().contiguous()
        rows = rows.clone() if rows.data_ptr() % 16 else rows
        out = rows.new_empty(
            len(rows), layer.out_features, dtype=torch.bfloat16 if inputs.dtype == torch.bfloat16 else torch.float32
        )
        if len(rows):
            call(
                Device.linear,
                [rows, layer.values.view(torch.bfloat16), layer.indices[:, : layer.in_features // 16], out],
            )
        return out.to(inputs.dtype).view(*inputs.shape[:-1], layer.out_features)

    @staticmethod
    def backward(*_: Any) -> None:
        raise UsageError("SparseLinear has no backward pass; train before calling sparsify")


class SparseLinear(nn.Module):
    """A 2:4 `Linear` for inference. It holds 56% of the bytes of bfloat16 weights, and computes in that type."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        if reason := _obstacle(linear):
            raise UsageError(f"this layer cannot be packed, because {reason}")
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        dense, words = linear.weight.detach().bfloat16().contiguous().clone(), linear.in_features // 16
        # As integers, which `module.to(dtype)` leaves alone. A row of indices fills whole 16-byte pieces.
        for name, cols in (("values", 8 * words), ("indices", words + -words % 8)):
            self.register_buffer(name, dense.new_zeros(len(dense), cols, dtype=torch.int16))
        call(Device.compress, [dense, self.values.view(torch.bfloat16), self.indices[:, :words]])

    def forward(self, inputs: Tensor) -> Tensor:
        out = _Product.apply(inputs, self)
        return out if self.bias is None else out + self.bias

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


def sparsify(model: nn.Module) -> list[str]:
    """Replaces each 2:4 `Linear` of a model with a `SparseLinear`, where its shape allows, and gives their names."""
    replaced = []
    # PyTorch's own transformer layers read their parts' weights directly.
    skipped = (nn.Linear, nn.TransformerEncoderLayer)
    parents = [pair for pair in model.named_modules() if not isinstance(pair[1], skipped)]
    for prefix, parent in parents:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear and not _obstacle(child):
                setattr(parent, name, SparseLinear(child))
                replaced.append(f"{prefix}.{name}".lstrip("."))
    return replaced
