"""cuSPARSELt's product, through the library that PyTorch ships: its plan made once, with its best algorithm."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from pytorch_baselines import median_microseconds

BF16, E4M3, COMPUTE_32F, BY_COLUMNS, BY_ROWS, ALIGNMENT = 14, 28, 2, 1, 2, 16


def product(tokens: int, features: int, depth: int, out_order: int, is_fp8: bool) -> Callable[[], None]:
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.parent.glob("*/**/libcusparseLt.so*"))))
    # Room for each opaque struct, in any version.
    structs = torch.zeros(7, 1 << 14, dtype=torch.uint8)
    handle, a, b, c, operation, choice, plan = (c_void_p(row.data_ptr()) for row in structs)

    def call(name: str, *arguments: object) -> None:
        passed = (c_void_p(value.data_ptr()) if torch.is_tensor(value) else value for value in arguments)  # type: ignore[attr-defined]
        if status := getattr(library, f"cusparseLt{name}")(handle, *passed):
            raise RuntimeError(f"cusparseLt{name} gave {status}, for the structs at {structs.data_ptr():#x}")

    def matrix(rows: int, cols: int, order: int, dtype: int = E4M3 if is_fp8 else BF16) -> list[object]:
        return [*map(c_int64, (rows, cols, cols if order == BY_ROWS else rows)), ALIGNMENT, dtype, order]

    weights, inputs, out = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((features, depth), (tokens, depth), (tokens, features))
    )
    groups = weights.view(-1, 4)
    groups.scatter_(1, groups.abs().topk(2, largest=False).indices, 0)
    if is_fp8:
        weights, inputs = (own.to(torch.float8_e4m3fn) for own in (weights, inputs))
    call("Init")
    call("StructuredDescriptorInit", a, *matrix(features, depth, BY_ROWS), 0)
    call("DenseDescriptorInit", b, *matrix(tokens, depth, BY_ROWS))
    call("DenseDescriptorInit", c, *matrix(features, tokens, out_order, BF16))
    call("MatmulDescriptorInit", operation, 0, 1, a, b, c, c, COMPUTE_32F)
    call("MatmulAlgSelectionInit", choice, operation, 0)
    call("MatmulPlanInit", plan, operation, choice)
    sizes = [c_size_t() for _ in range(3)]
    call("SpMMACompressedSize", plan, byref(sizes[0]), byref(sizes[1]))
    call("MatmulGetWorkspace", plan, byref(sizes[2]))
    packed, scratch, workspace = (torch.empty(size.value + 256, device="cuda", dtype=torch.uint8) for size in sizes)
    call("SpMMACompress", plan, weights, packed, scratch, None)
    arguments = (plan, byref(c_float(1)), packed, inputs, byref(c_float(0)), out, out, workspace, None, 0)
    call("MatmulSearch", *arguments)
    call("Matmul", *arguments)
    found = out[0] if out_order == BY_COLUMNS else out.view(features, tokens)[:, 0]
    torch.testing.assert_close(found.float(), weights.float() @ inputs[0].float(), rtol=0.02, atol=2 if is_fp8 else 0.5)
    return lambda: call("Matmul", *arguments)


def microseconds(tokens: int, features: int, depth: int, *, is_fp8: bool = False) -> float:
    """With the faster layout of the output."""
    orders = (BY_COLUMNS, BY_ROWS)
    return float(min(median_microseconds(product(tokens, features, depth, order, is_fp8)) for order in orders))
