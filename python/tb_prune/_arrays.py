"""Kernels and solvers on NumPy arrays and PyTorch tensors. A result is of its input's kind, on the same device."""

import os
import sys
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._bridge import call, floats, in_type_of, is_tensor
from ._native import Device
from .errors import UsageError

Array = TypeVar("Array")


@dataclass(frozen=True)
class PrunedLayer(Generic[Array]):
    """What `prune_layer` found."""

    weights: Array
    method: str
    """`magnitude` if the Hessian was of no use."""
    relative_error: float | None
    """The squared change of the layer's output, over its squared output."""
    remarks: list[str]


@dataclass(frozen=True)
class TbFile:
    """The contents of a `.tb` file, which holds no shape."""

    weights: NDArray[Any]
    dtype: str
    """As stored. The weights are float64 if that is `f64`, and else float32."""
    sparsity: str | None


def nm_mask(scores: Array, sparsity: str = "2:4") -> Array:
    """True for the N largest magnitudes of every M along the last dimension; ties keep the first."""
    values, kept = floats(scores), floats(scores, fresh=True)
    if 0 in values.shape or values.ndim == 0:
        raise UsageError("the scores are empty, or a single number; give rows of whole groups")
    kept[...] = 1
    call(Device.keep_largest, [own.reshape(-1, values.shape[-1]) for own in (kept, values)], sparsity)
    mask: Array = kept != 0
    return mask


def fisher_diagonal(gradients: Array) -> Array:
    """The mean square of some gradients, which are stacked along the first dimension."""
    stack = floats(gradients)
    if 0 in stack.shape or stack.ndim < 2:
        raise UsageError("the gradients must be a stack of at least one")
    sums = floats(stack[0], fresh=True)
    call(Device.fisher_diagonal, [stack.reshape(len(stack), -1), sums.reshape(1, -1)])
    mean: Array = sums / len(stack)
    return mean


def fisher_scores(weights: Array, fisher: Array, damping: float = 0.01) -> Array:
    """What removing each weight costs: `w² (F + damping x mean F)`."""
    values, diagonal, scores = floats(weights), floats(fisher), floats(weights, fresh=True)
    if values.shape != diagonal.shape:
        raise UsageError(f"the weights are {tuple(values.shape)}, but the Fisher diagonal is {tuple(diagonal.shape)}")
    call(
        Device.importance, [own.reshape(1, -1) for own in (values, diagonal, scores)], damping * float(diagonal.mean())
    )
    result: Array = scores
    return result


def prune_layer(weights: Array, hessian: Array, sparsity: str = "2:4", *, method: str = "admm") -> PrunedLayer[Array]:
    """Prunes outputs x inputs weights, given `X.T @ X` of their inputs, by admm, sparsegpt, wanda or magnitude."""
    pruned = floats(weights, fresh=True)
    if not (abs(pruned) < float("inf")).all():
        raise UsageError("the weights hold NaN or infinity; load them again")
    found = call(Device.solve, [pruned, floats(hessian, fresh=True)], sys.maxsize, sparsity, method)
    return PrunedLayer(in_type_of(weights, pruned), *found)


def read_tb(path: str | os.PathLike[str]) -> TbFile:
    """Reads a `.tb` file."""
    weights, dtype, sparsity = _native.read_tb(path)
    return TbFile(np.frombuffer(weights).astype(np.float64 if dtype == "f64" else np.float32), dtype, sparsity)


def write_tb(path: str | os.PathLike[str], weights: Any, sparsity: str | None = None, *, dtype: str = "f32") -> None:
    """Writes or replaces a `.tb` file. With a pattern, the weights must have it already."""
    values = np.asarray(weights.detach().cpu().double() if is_tensor(weights) else weights, np.float64)
    pruned = None
    if sparsity is not None:
        kept = nm_mask((values != 0).astype(np.float32), sparsity)
        if values[kept == 0].any():
            raise UsageError(f"the weights are not {sparsity}; prune them first, or give no sparsity")
        pruned = (sparsity, kept.tobytes())
    _native.write_tb(path, values.tobytes(), dtype, pruned)
