"""Running 2:4 layers inside PyTorch, from their packed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ._bridge import call
from ._native import Device
from .errors import UsageError

STEP = 64


def _is_two_of_four(weight: Tensor) -> bool:
    return bool((weight.reshape(-1, 4) != 0).sum(1).max() <= 2)


def _obstacle(linear: nn.Linear) -> str | None:
    if linear.in_features % STEP or not linear.weight.numel():
        return f"{STEP} does not divide its {linear.in_features} inputs"
    if not _is_two_of_four(linear.weight):
        return "it is not 2:4; prune it first"
    return None


class _SparseGemm(torch.autograd.Function):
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

    values: Tensor
    indices: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        if reason := _obstacle(linear):
            raise UsageError(f"this layer cannot be packed, because {reason}")
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        self._saved_dtype, words = linear.weight.dtype, linear.in_features // 16
        # As integers, which `module.to(dtype)` leaves alone. A row of indices fills whole 16-byte pieces.
        for name, cols in (("values", 8 * words), ("indices", words + -words % 8)):
            zeros = linear.weight.new_zeros(self.out_features, cols, dtype=torch.int16)
            self.register_buffer(name, zeros, persistent=False)
        self._pack(linear.weight)

    def _pack(self, weight: Tensor) -> None:
        dense = weight.detach().to(self.values.device, torch.bfloat16).contiguous().clone()
        call(Device.compress, [dense, self.values.view(torch.bfloat16), self.indices[:, : self.in_features // 16]])

    def dense_weight(self) -> Tensor:
        """The weight with its zeros, in bfloat16. It is a copy on the CPU."""
        words = self.indices[:, : self.in_features // 16].cpu()
        places = (words[..., None] >> torch.arange(0, 16, 2, dtype=torch.int16)) & 3
        groups = torch.zeros(self.out_features, self.in_features // 4, 4, dtype=torch.int16)
        groups.scatter_(2, places.view(len(groups), -1, 2).long(), self.values.cpu().view(len(groups), -1, 2))
        return groups.view(self.out_features, self.in_features).view(torch.bfloat16)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # The state is that of a `Linear`, so that a saved model loads without this package.
        destination[prefix + "weight"] = self.dense_weight().to(self._saved_dtype)
        super()._save_to_state_dict(destination, prefix, keep_vars)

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

    def forward(self, inputs: Tensor) -> Tensor:
        out = _SparseGemm.apply(inputs, self)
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
