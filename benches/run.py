"""Prints each speed figure beside its baseline. Needs PyTorch, safetensors, NumPy and 45 GB of disk.

python benches/run.py TEXT.jsonl [PART...]    on a GPU; the parts are those of GPU_PARTS
python benches/run.py TEXT.jsonl cpu --model FOLDER
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cusparselt
import pytorch_baselines
import random_model

GPU_PARTS = ["products", "attention", "sparse", "decoding", "fast", "balanced", "quantize", "formats", "70b", "scaling"]
# The quickest job that gives each format. Speed does not depend on how well the weights were chosen.
FORMATS = {
    "2:4": "--method magnitude",
    "int4": "quantize --method rtn",
    "iq4": "quantize --method rtn --weights iq4",
    "2:4 with int4": "--method magnitude --weights int4 --samples 1 --seq-len 64",
}


@dataclass(frozen=True)
class Bench:
    program: str
    kernels: str
    text: Path
    folder: Path

    def model(self, shape: str, blocks: int) -> Path:
        folder = self.folder / f"{shape}-{blocks}"
        if not folder.exists():
            random_model.write(folder, shape, blocks)
            os.sync()
        return folder

    def job(self, model: Path, flags: str) -> dict[str, Any]:
        """Prints one job's time and memory, and gives its report with the whole command's time as `wall`."""
        output, start, private = self.folder / "output", time.perf_counter(), 0
        command = [self.program, *flags.split(), "-q", "--model", model, "--calibration", self.text, "--output", output]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as job:
            while job.poll() is None:
                found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
                private = max(private, 1024 * int(found[1]) if found else 0)
                time.sleep(0.02)
        wall = time.perf_counter() - start
        report: dict[str, Any] = json.loads((output / "report.json").read_text())
        shutil.rmtree(output)
        stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in report["seconds"].items() if name != "total")
        memory = f"device {report['peak_device_bytes'] / 2**30:.1f} GiB, private host {private / 2**30:.1f} GiB"
        print(f"{model.name} {flags} on {report['device_name']}: {wall:.1f} s ({stages}); {memory}", flush=True)
        return report | {"wall": wall}

    def time_kernels(self, *names: str) -> str:
        return subprocess.check_output([*shlex.split(self.kernels), *names], text=True)

    def attention(self) -> None:
        lines = self.time_kernels("Attention", "AttentionBackward")
        for head_width in (64, 128):
            ours = re.findall(rf"(Attention\w*) .* heads of {head_width} +([\d.]+)", lines)
            for (name, own), theirs in zip(ours, pytorch_baselines.attention_microseconds(head_width), strict=True):
                print(f"{name}, heads of {head_width}: {own} µs, PyTorch {theirs:.1f}: {theirs / float(own):.0%}")

    def sparse(self) -> None:
        for line in self.time_kernels("Linear").splitlines():
            found = re.search(r"packed (\d{4,}) x (\d+) x (\d+) +([\d.]+)", line)
            theirs = cusparselt.microseconds(*map(int, found.groups()[:3])) if found else 0
            print(line + (f"; {theirs / float(found[4]):.0%} of cuSPARSELt ({theirs:.1f} µs)" if found else ""))

    def decoding(self, model: Path) -> None:
        found = json.loads(subprocess.check_output([self.program, "bench", model, "--json", "-q"]))
        for rates in [found["prefill"], *found["decoding"]]:
            case = f"batch {rates['batch']}" if "batch" in rates else f"prefill of {found['prefill_tokens']}"
            print(
                f"{case}: {rates['dense']:.1f} tokens a second, sparse {rates['sparse']:.1f}: {rates['speed_up']:.2f}x"
            )
        for side in ("dense", "sparse"):
            share = found[f"{side}_bytes"] * found["decoding"][0][side] / found["copy_bytes_per_second"]
            print(
                f"{side}, batch 1: {share:.0%} of a copy's {found['copy_bytes_per_second'] / 1e9:.0f} GB/s", flush=True
            )

    def formats(self, model: Path) -> None:
        """Prints the speed of `generate` for the dense model and for each packed format of it."""

        def rate(folder: Path) -> float:
            command = [self.program, "generate", str(folder), "--prompt", "Once", "--json", "-q"]
            return float(json.loads(subprocess.check_output(command))["tokens_per_second"])

        dense, output = rate(model), self.folder / "output"
        print(f"dense: {dense:.1f} tokens a second")
        for name, flags in FORMATS.items():
            command = [self.program, *flags.split(), "-q", "--model", model, "--format", "packed", "--output", output]
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
            own, size = rate(output), sum(file.stat().st_size for file in output.glob("*.safetensors"))
            print(f"{name}, {size / 1e9:.2f} GB: {own:.1f} tokens a second: {own / dense:.2f}x", flush=True)
            shutil.rmtree(output)

    def against_sparsegpt(self, model: Path, flags: str, device: str) -> None:
        report = self.job(model, f"{flags} --device {device}")
        theirs = len(report["layers"]) / 7 * block_seconds(model, report["calibration_tokens"] // 2048, device)
        print(f"  SparseGPT in PyTorch, extrapolated: {theirs:.0f} s, or {theirs / report['wall']:.2f} times as long")


@cache
def block_seconds(model: Path, windows: int, device: str) -> float:
    seconds: float = pytorch_baselines.sparsegpt_seconds(model, windows, device, 3 if device == "cpu" else 1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("parts", nargs="*", default=GPU_PARTS)
    parser.add_argument("--model", type=Path, help="the real model for the cpu part")
    parser.add_argument("--blocks", type=int, default=32, help="of the 7B shape")
    parser.add_argument("--program", default="target/release/tb-prune")
    parser.add_argument("--kernels", default="cargo bench -q -p tb-prune --features faer --bench kernels --")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.program, arguments.kernels, arguments.text, Path(folder))
        for part in arguments.parts:
            if part == "products":
                print(bench.time_kernels("Gemm"))
            elif part == "attention":
                bench.attention()
            elif part == "sparse":
                bench.sparse()
            elif part == "decoding":
                bench.decoding(bench.model("7b", arguments.blocks))
            elif part in ("fast", "balanced"):
                bench.against_sparsegpt(bench.model("7b", arguments.blocks), f"--effort {part}", "cuda")
            elif part == "quantize":
                for effort in ("fast", "balanced"):
                    bench.job(bench.model("7b", arguments.blocks), f"quantize --effort {effort}")
            elif part == "formats":
                bench.formats(bench.model("7b", arguments.blocks))
            elif part == "70b":
                bench.job(bench.model("70b", 2), "--effort fast --max-memory 24GiB")
            elif part == "scaling":
                for blocks, samples in ((1, 12), (10, 12), (1, 120)):
                    bench.job(bench.model("7b", blocks), f"--effort fast --samples {samples}")
            elif part == "cpu" and arguments.model:
                bench.against_sparsegpt(arguments.model, "--effort fast", "cpu")
            else:
                parser.error(f"{part} is no part, or lacks --model")


if __name__ == "__main__":
    main()
