"""What PyTorch needs for the same work: SparseGPT as its paper describes it, attention, and low-bit products."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

WINDOW = 2048
LAYERS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def median_microseconds(work: Callable[[], object]) -> float:
    """In rounds as long as those of the kernels' benchmark."""
    repeats = int(0.015 / min(seconds(work, 2) for _ in range(2))) + 1
    return sorted(seconds(work, repeats) for _ in range(7))[3] * 1e6


def sweep(weights: Tensor, hessian: Tensor) -> Tensor:
    """Prunes to 2:4 a column at a time, in panels of 128."""
    hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    for left in range(0, weights.shape[1], 128):
        panel, own = weights[:, left : left + 128], factor[left : left + 128, left : left + 128]
        errors, dropped = torch.zeros_like(panel), torch.zeros_like(panel, dtype=torch.bool)
        for col in range(panel.shape[1]):
            if col % 4 == 0:
                worth = (panel[:, col : col + 4] / own.diagonal()[col : col + 4]).square()
                dropped.scatter_(1, col + worth.topk(2, largest=False).indices, True)
            errors[:, col] = panel[:, col] * dropped[:, col] / own[col, col]
            panel[:, col:].addr_(errors[:, col], own[col, col:], alpha=-1)
        panel.masked_fill_(dropped, 0)
        weights[:, left + 128 :] -= errors @ factor[left : left + 128, left + 128 :]
    return weights


def forward(x: Tensor, weights: dict[str, Tensor], head_width: int, hessians: dict[str, Tensor]) -> Tensor:
    """One window through a block, adding to the Hessians that are given. It leaves out the rotary embedding."""

    def linear(name: str, inputs: Tensor) -> Tensor:
        if name in hessians:
            hessians[name].addmm_(inputs.float().T, inputs.float())
        return functional.linear(inputs, weights[name])

    normed = functional.rms_norm(x, x.shape[-1:], weights["input_layernorm"])
    heads = [linear(name, normed).view(1, WINDOW, -1, head_width).transpose(1, 2) for name in LAYERS[:3]]
    mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    x = x + linear(LAYERS[3], mixed.transpose(1, 2).reshape(WINDOW, -1))
    normed = functional.rms_norm(x, x.shape[-1:], weights["post_attention_layernorm"])
    return x + linear(LAYERS[6], functional.silu(linear(LAYERS[4], normed)) * linear(LAYERS[5], normed))


@torch.no_grad()  # type: ignore[untyped-decorator]
def sparsegpt_seconds(model: Path, windows: int, device: str, blocks: int) -> float:
    """The mean time for each of a model's first blocks on random inputs, without loading, saving or scoring."""
    config = json.loads((model / "config.json").read_text())
    dtype, width = torch.float32 if device == "cpu" else torch.bfloat16, config["hidden_size"]
    run = partial(forward, head_width=width // config["num_attention_heads"])
    stream = torch.randn(windows, WINDOW, width, device=device, dtype=dtype)
    sweep(torch.randn(4, 128, device=device), torch.eye(128, device=device))

    def prune(weights: dict[str, Tensor]) -> None:
        hessians = {name: torch.zeros([weights[name].shape[1]] * 2, device=device) for name in LAYERS}
        for window in stream:
            run(window, weights, hessians=hessians)
        for name, hessian in hessians.items():
            weights[name] = sweep(weights[name].float(), hessian).to(dtype)
        for window in stream:
            window.copy_(run(window, weights, hessians={}))

    total, names = 0.0, [*LAYERS, "input_layernorm", "post_attention_layernorm"]
    with safe_open(model / "model.safetensors", "pt") as file:
        for index in range(blocks):
            weights = {name: file.get_tensor(f"model.layers.{index}.{name}.weight").to(device, dtype) for name in names}
            total += seconds(partial(prune, weights))
    return total / blocks


def attention_microseconds(head_width: int, cap: int, seen: int) -> list[float]:
    """Forward and backward by the fastest back end for each, on the shape of the kernels' benchmark.

    Only FlexAttention has a soft cap, or skips the keys outside a sliding window of `seen` tokens.
    """
    shape = (8, WINDOW, 4096 // head_width, head_width)
    *inputs, slope = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(1, 2).requires_grad_() for _ in range(4)
    )

    def both(attend: Callable[[], Tensor]) -> list[float]:
        passes = (attend, partial(torch.autograd.grad, attend(), inputs, slope, retain_graph=True))
        return [median_microseconds(work) for work in passes]

    if cap or seen < WINDOW:
        mask = create_block_mask(lambda _, __, q, k: (k <= q) & (q - k < seen), None, None, WINDOW, WINDOW)
        capped = (lambda score, b, h, q, k: cap * torch.tanh(score / cap)) if cap else None
        with torch._functorch.config.patch(donated_buffer=False):
            return both(partial(torch.compile(flex_attention, dynamic=False), *inputs, capped, mask))
    times = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        # Not every back end has every width of head.
        with sdpa_kernel(backend), suppress(RuntimeError):
            times.append(both(partial(functional.scaled_dot_product_attention, *inputs, is_causal=True)))
    return [min(column) for column in zip(*times, strict=True)]


def fp8_microseconds(tokens: int, features: int, depth: int) -> float:
    """cuBLAS's quickest fp8 product, which has one scale for each operand and does not widen its sums."""
    inputs, weights = (torch.randn(rows, depth, device="cuda").to(torch.float8_e4m3fn) for rows in (tokens, features))
    one = torch.ones((), device="cuda")
    return median_microseconds(
        partial(torch._scaled_mm, inputs, weights.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    )


def grouped_microseconds(slots: int, features: int, depth: int, experts: int) -> float:
    """`_grouped_mm`, with the uneven shares that the kernels' benchmark deals out."""
    mean, numbers = slots // experts, torch.arange(experts, device="cuda")
    ends = (mean + (1 - numbers % 2 * 2) * (numbers // 2 * 37 % 64 * mean // 128)).cumsum(0).int()
    inputs, weights = (torch.randn(*rows, depth, device="cuda").bfloat16() for rows in ([slots], [experts, features]))
    return median_microseconds(partial(torch._grouped_mm, inputs, weights.mT, offs=ends))


def int4_block_microseconds(tokens: int) -> float:
    """The layers of a block of LLaMA-2-7B by `_weight_int4pack_mm`, as one graph like ours, with its best packing."""
    times = []
    for inner_tiles in (2, 4, 8):
        calls = []
        for features, depth in 4 * [(12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008)]:
            codes = torch.randint(256, (features, depth // 2), device="cuda", dtype=torch.uint8)
            scales = torch.randn(depth // 64, features, 2, device="cuda", dtype=torch.bfloat16)
            inputs = torch.randn(tokens, depth, device="cuda", dtype=torch.bfloat16)
            packed = torch._convert_weight_to_int4pack(codes, inner_tiles)
            calls.append(partial(torch._weight_int4pack_mm, inputs, packed, 64, scales))
        calls[0]()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for call in calls:
                call()
        times.append(median_microseconds(graph.replay) / 4)
    return min(times)
