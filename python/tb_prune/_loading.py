"""Loading a result in any of its formats as a transformers model."""

import os
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from ._commands import convert
from ._sparse import sparsify


def from_pretrained(model: str | os.PathLike[str], *, sparse: bool = True, **options: Any) -> Any:
    """Loads an `hf`, `packed` or `tb` folder as `AutoModelForCausalLM.from_pretrained` would, with its `options`.

    With `sparse`, its 2:4 layers become `SparseLinear` ones. A folder that transformers cannot read passes through a
    temporary one.
    """
    load = import_module("transformers").AutoModelForCausalLM.from_pretrained
    if any(next(Path(model).glob(pattern), None) for pattern in ("*.packed.safetensors", "model.tbm")):
        with tempfile.TemporaryDirectory(prefix="tb-prune-") as scratch:
            convert(model, plain := Path(scratch, "model"), format="hf", progress=False)
            loaded = load(plain, **options)
    else:
        loaded = load(model, **options)
    if sparse:
        sparsify(loaded)
    return loaded
