"""Handing NumPy arrays and PyTorch tensors to the kernels, without copies and in their stream's order."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ._native import Device
from .errors import UsageError

Result = TypeVar("Result")


def is_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def call(kernel: Callable[..., Result], matrices: list[Any], *settings: object) -> Result:
    """Calls a method of `Device` on matrices that all lie on one."""
    capsules = [
        sys.modules["torch"].utils.dlpack.to_dlpack(own.detach()) if is_tensor(own) else own.__dlpack__()
        for own in matrices
    ]
    first = matrices[0]
    if not is_tensor(first) or first.device.type == "cpu":
        return kernel(Device("cpu", 0), *capsules, *settings)
    if first.device.type != "cuda":
        raise UsageError(f"there are no kernels for {first.device}; move the tensors to cpu or cuda")
    cuda = sys.modules["torch"].cuda
    with cuda.device(first.device):
        return kernel(Device(str(first.device), cuda.current_stream().cuda_stream), *capsules, *settings)


def floats(array: Any, *, fresh: bool = False) -> Any:
    """An array as the kernels can read it, copied only if it must be; or a fresh one of float32 to write in."""
    if is_tensor(array):
        torch = sys.modules["torch"]
        keeps_type = not fresh and array.dtype in (torch.float16, torch.bfloat16)
        return array.detach().to(array.dtype if keeps_type else torch.float32, copy=fresh).contiguous()
    if fresh:
        return np.array(array, np.float32, order="C")
    return np.require(array, np.float16 if np.asarray(array).dtype == np.float16 else np.float32, "CAWE")


def in_type_of(original: Any, array: Any) -> Any:
    """Unless the original's is no float."""
    if is_tensor(original):
        return array.to(original.dtype) if original.is_floating_point() else array
    return (
        array.astype(original.dtype, copy=False)
        if np.asarray(original).dtype.kind == "f" and hasattr(original, "dtype")
        else array
    )
