"""What the layers that run on our kernels inside PyTorch share."""

from typing import Any

import torch
from torch import Tensor, nn

from .errors import UsageError


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: "PackedLinear") -> Tensor:
        context.kind = type(layer).__name__
        rows = inputs.reshape(-1, inputs.shape[-1]).bfloat16().contiguous()
        rows = rows.clone() if rows.data_ptr() % 16 else rows
        out = rows.new_empty(
            len(rows), layer.out_features, dtype=torch.bfloat16 if inputs.dtype == torch.bfloat16 else torch.float32
        )
        if len(rows):
            layer._multiply(rows, out)
        return out.to(inputs.dtype).view(*inputs.shape[:-1], layer.out_features)

    @staticmethod
    def backward(context: Any, *_: Any) -> None:
        raise UsageError(f"{context.kind} has no backward pass; train before calling sparsify")


def with_zeros(values: Tensor, indices: Tensor) -> Tensor:
    """2:4 weights in full, on the CPU, from the 16-bit values that are kept and a word of indices for each eight."""
    places = (indices.cpu()[..., None] >> torch.arange(0, 16, 2, dtype=torch.int16)) & 3
    groups = torch.zeros(len(values), values.shape[1] // 2, 4, dtype=torch.int16)
    groups.scatter_(2, places.view(len(groups), -1, 2).long(), values.cpu().view(torch.int16).view(len(groups), -1, 2))
    return groups.view(len(groups), -1).view(torch.bfloat16)


class PackedLinear(nn.Module):
    """A `Linear` for inference. Its buffers are integers, which `module.to(dtype)` leaves alone."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        self._saved_dtype = linear.weight.dtype

    def _multiply(self, rows: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def dense_weight(self) -> Tensor:
        """The whole weight in bfloat16. It is a copy on the CPU."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # The state is that of a `Linear`, so that a saved model loads without this package.
        destination[prefix + "weight"] = self.dense_weight().to(self._saved_dtype)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def forward(self, inputs: Tensor) -> Tensor:
        out = _Gemm.apply(inputs, self)
        return out if self.bias is None else out + self.bias

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
