"""The program's commands. Each gives what `--json` prints, and takes any other flag as a keyword: `seq_len=512`."""

import json
import os
from collections.abc import Sequence

from . import _native
from ._progress import Progress
from ._result import Result

Path = str | os.PathLike[str]
Value = Path | int | float | bool | Sequence[Path] | None


def _run(command: list[str], operands: list[Path], options: dict[str, Value], progress: bool | None) -> Result:
    flags = []
    for name, given in options.items():
        values = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        for value in values:
            flag = "--" + name.replace("_", "-")
            if value is True:
                flags.append(flag)
            elif value is not None and value is not False:
                flags.append(f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}")
    arguments = [*command, *flags, *(["--"] if operands else []), *(os.fspath(own) for own in operands)]
    with Progress(progress) as shown:
        answer = Result(json.loads(_native.answer(arguments, shown.listen)))
    return answer


def prune(
    model: Path | None = None,
    *,
    output: Path | None = None,
    sparsity: str | float = "2:4",
    method: str | None = None,
    effort: str | None = None,
    calibration: Path | Sequence[Path] | None = None,
    device: str = "auto",
    progress: bool | None = None,
    **options: Value,
) -> Result:
    """Prunes a folder or a hub model, or else the built-in one, and gives the report. Ctrl-C leaves work to resume."""
    named: dict[str, Value] = {
        "model": model,
        "output": output,
        "sparsity": sparsity,
        "method": method,
        "effort": effort,
        "calibration": calibration,
        "device": device,
    }
    return _run([], [], named | options, progress)


def quantize(
    model: Path | None = None,
    *,
    output: Path | None = None,
    weights: str | None = None,
    group_size: int | None = None,
    effort: str | None = None,
    calibration: Path | Sequence[Path] | None = None,
    device: str = "auto",
    progress: bool | None = None,
    **options: Value,
) -> Result:
    """Quantizes a model and gives the report. An `output` that ends in `.gguf` is one file for llama.cpp."""
    named: dict[str, Value] = {
        "model": model,
        "output": output,
        "weights": weights,
        "group_size": group_size,
        "effort": effort,
        "calibration": calibration,
        "device": device,
    }
    return _run(["quantize"], [], named | options, progress)


def recover(
    model: Path,
    *,
    teacher: Path,
    output: Path | None = None,
    minutes: float | None = None,
    calibration: Path | Sequence[Path] | None = None,
    device: str = "auto",
    progress: bool | None = None,
    **options: Value,
) -> Result:
    """Goes on training a pruned or quantized model from its dense original, and gives the report."""
    named: dict[str, Value] = {
        "model": model,
        "teacher": teacher,
        "output": output,
        "minutes": minutes,
        "calibration": calibration,
        "device": device,
    }
    return _run(["recover"], [], named | options, progress)


def evaluate(
    model: Path,
    text: Path | Sequence[Path] | None = None,
    *,
    tasks: Path | Sequence[Path] | None = None,
    reference: Path | None = None,
    device: str = "auto",
    progress: bool | None = None,
    **options: Value,
) -> Result:
    """Gives a model's `perplexity` and its accuracy on `tasks`, and with a reference its `kl_divergence` from that."""
    named: dict[str, Value] = {"text": text, "tasks": tasks, "reference": reference, "device": device}
    return _run(["eval"], [model], named | options, progress)


def compare(
    dense: Path, *others: Path, output: Path | None = None, progress: bool | None = None, **options: Value
) -> Result:
    """Gives in `models` the size, quality and speed of a dense model and its results. `output` is an HTML page."""
    return _run(["compare"], [dense, *others], {"output": output, **options}, progress)


def verify(model: Path, sparsity: str | float | None = None, *, progress: bool | None = None) -> Result:
    """Tells in `ok` whether a model is whole, finite and N:M, and in `problems` where it is not."""
    return _run(["verify"], [model], {"sparsity": sparsity}, progress)


def convert(
    model: Path, output: Path, *, format: str | None = None, progress: bool | None = None, **options: Value
) -> Result:
    """Stores a model as `hf`, `packed`, `gguf` or `tb`."""
    return _run(["convert"], [model, output], {"format": format, **options}, progress)


def generate(model: Path, prompt: str, *, progress: bool | None = None, **options: Value) -> Result:
    """Continues a prompt, and gives the `text` and its `token_ids`."""
    return _run(["generate"], [model], {"prompt": prompt, **options}, progress)
