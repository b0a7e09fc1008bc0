"""Loading a result in any of its formats as a transformers model."""

import os
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from ._commands import _run, convert
from ._sparse import sparsify


def from_pretrained(model: str | os.PathLike[str], *, sparse: bool = True, **options: Any) -> Any:
    """Loads a result in any format as `AutoModelForCausalLM.from_pretrained` would, with its `options`.

    With `sparse`, its 2:4 layers become `SparseLinear` ones. What transformers cannot read passes through a
    temporary folder, in which quantized layers are expanded to plain weights.
    """
    load = import_module("transformers").AutoModelForCausalLM.from_pretrained
    is_ours = any(next(Path(model).glob(pattern), None) for pattern in ("*.packed.safetensors", "model.tbm"))
    if is_ours or (Path(model).suffix.lower() == ".gguf" and Path(model).is_file()):
        with tempfile.TemporaryDirectory(prefix="tb-prune-") as scratch:
            tensors = _run(["inspect"], [model], {}, progress=False)["tensors"]
            dtype = next((tensor["dtype"] for tensor in tensors if tensor["weights"]), None)
            convert(model, plain := Path(scratch, "model"), format="hf", dtype=dtype, progress=False)
            loaded = load(plain, **options)
    else:
        loaded = load(model, **options)
    if sparse:
        sparsify(loaded)
    return loaded
