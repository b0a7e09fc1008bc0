"""Putting our kernels into a PyTorch model, and loading a result in any of its formats as a transformers model."""

import os
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from ._commands import _run, convert
from ._native import StoredModel
from ._quantized import QuantizedLinear
from ._sparse import SparseLinear, obstacle
from .errors import UsageError


def _packed(linear: nn.Linear, name: str, stored: StoredModel | None) -> nn.Module | None:
    # A CPU's integer dot products gain nothing from 2:4.
    if not stored or not (found := stored.quantized(f"{name}.weight", linear.weight.is_cuda)):
        return None if obstacle(linear) else SparseLinear(linear)
    weights, shape, parts = found
    if shape == list(linear.weight.shape) and (layer := QuantizedLinear(linear, weights, parts))._equals(linear.weight):
        return layer
    raise UsageError(f"{name} has other weights than the quantized model; load that with tb_prune.from_pretrained")


def sparsify(model: nn.Module, *, quantized: str | os.PathLike[str] | None = None) -> list[str]:
    """Replaces each 2:4 `Linear` of a model with a `SparseLinear`, where its shape allows, and gives their names.

    `quantized` is the stored result whose weights the model has. Its quantized layers become `QuantizedLinear` ones.
    """
    stored = None if quantized is None else StoredModel(quantized)
    # PyTorch's own transformer layers read their parts' weights directly.
    skipped = (nn.Linear, nn.TransformerEncoderLayer)
    replaced = []
    for prefix, parent in [pair for pair in model.named_modules() if not isinstance(pair[1], skipped)]:
        for name, child in list(parent.named_children()):
            path = f"{prefix}.{name}".lstrip(".")
            if type(child) is nn.Linear and (layer := _packed(child, path, stored)):
                setattr(parent, name, layer)
                replaced.append(path)
    return replaced


def _load(model: str | os.PathLike[str], **options: Any) -> Any:
    transformers = import_module("transformers")
    # For these families, `AutoModelForCausalLM` has no class, or one without the vision tower.
    config, _ = transformers.PretrainedConfig.get_config_dict(model, **options)
    sees_images = config.get("model_type") in ("mistral3", "qwen3_5", "qwen3_5_moe")
    auto = transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM
    return auto.from_pretrained(model, **options)


def from_pretrained(model: str | os.PathLike[str], *, sparse: bool = True, **options: Any) -> Any:
    """Loads a result in any format as `AutoModelForCausalLM.from_pretrained` would, with its `options`.

    With `sparse`, its 2:4 and quantized layers run on our kernels. What is not a folder of plain weights passes through
    a temporary one.
    """
    path = Path(model)
    is_ours = any(next(path.glob(pattern), None) for pattern in ("*.packed.safetensors", "model.tbm"))
    is_ours |= path.suffix.lower() == ".gguf" and path.is_file()
    # Only our own results are known to open, because a folder for transformers may hold any quantizer's.
    is_result = (path / "report.json").is_file() and (path / "config.json").is_file()
    is_quantized = is_result and b"quantization_config" in (path / "config.json").read_bytes()
    tensors = _run(["inspect"], [model], {}, progress=False)["tensors"] if is_ours or is_quantized else []
    dtype = next((tensor["dtype"] for tensor in tensors if tensor["weights"]), None)
    if is_ours or (dtype and sparse):
        with tempfile.TemporaryDirectory(prefix="tb-prune-") as scratch:
            convert(model, plain := Path(scratch, "model"), format="hf", dtype=dtype, progress=False)
            loaded = _load(plain, **options)
    else:
        loaded = _load(model, **options)
    if sparse:
        sparsify(loaded, quantized=model if dtype else None)
    return loaded
