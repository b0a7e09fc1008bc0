"""Prunes and quantizes language models, and prunes any PyTorch module. Only what takes a module needs PyTorch."""

from importlib import import_module, util
from typing import TYPE_CHECKING, Any

from ._arrays import PrunedLayer, TbFile, fisher_diagonal, fisher_scores, nm_mask, prune_layer, read_tb, write_tb
from ._commands import compare, convert, evaluate, generate, prune, quantize, recover, verify
from ._native import VERSION
from ._result import Result
from .errors import DeviceError, Error, ModelError, NumericalError, OutputError, TextError, UsageError

if TYPE_CHECKING:
    from ._loading import from_pretrained as from_pretrained
    from ._loading import sparsify as sparsify
    from ._modules import ModuleReport as ModuleReport
    from ._modules import prune_module as prune_module
    from ._quantized import QuantizedLinear as QuantizedLinear
    from ._sparse import SparseLinear as SparseLinear

__version__ = VERSION
__all__ = [
    "DeviceError",
    "Error",
    "ModelError",
    "NumericalError",
    "OutputError",
    "PrunedLayer",
    "Result",
    "TbFile",
    "TextError",
    "UsageError",
    "compare",
    "convert",
    "evaluate",
    "fisher_diagonal",
    "fisher_scores",
    "generate",
    "nm_mask",
    "prune",
    "prune_layer",
    "quantize",
    "read_tb",
    "recover",
    "verify",
    "write_tb",
]

_NEED_TORCH = {
    "ModuleReport": "_modules",
    "QuantizedLinear": "_quantized",
    "SparseLinear": "_sparse",
    "from_pretrained": "_loading",
    "prune_module": "_modules",
    "sparsify": "_loading",
}
if util.find_spec("torch") is not None:
    __all__ += list(_NEED_TORCH)


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'tb_prune' has no attribute {name!r}")
    if util.find_spec("torch") is None:
        raise ImportError(f"tb_prune.{name} needs PyTorch; install torch")
    return getattr(import_module(f".{_NEED_TORCH[name]}", __name__), name)
