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
from functools import cache, partial
from pathlib import Path
from typing import Any

import cusparselt
import pytorch_baselines
import random_model

GPU_PARTS = "products attention sparse fp8 layers decoding fast balanced quantize experts 70b scaling".split()
# Where the table of `layers` has the microseconds of int4.
INT4_COLUMN = 10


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
        found = re.findall(r"(Attention\w*) .* (heads of (\d+), cap (\d+), sees (\d+)) +([\d.]+)", lines)
        for passes in zip(found[::2], found[1::2], strict=True):
            times = pytorch_baselines.attention_microseconds(*map(int, passes[0][2:5]))
            for (name, case, *_, own), theirs in zip(passes, times, strict=True):
                print(f"{name}, {case}: {own} µs, PyTorch {theirs:.1f}: {theirs / float(own):.0%}", flush=True)

    def sparse(self) -> None:
        for line in self.time_kernels("Linear").splitlines():
            found = re.search(r"packed (\d{4,}) x (\d+) x (\d+) +([\d.]+)", line)
            theirs = cusparselt.microseconds(*map(int, found.groups()[:3])) if found else 0
            print(line + (f"; {theirs / float(found[4]):.0%} of cuSPARSELt ({theirs:.1f} µs)" if found else ""))

    def fp8(self) -> None:
        for line in self.time_kernels("Fp8Linear").splitlines():
            if found := re.search(r"(dense|packed) (\d+) x (\d+) x (\d+) +([\d.]+)", line):
                shape, is_dense = [int(side) for side in found.groups()[1:4]], found[1] == "dense"
                baseline = (
                    pytorch_baselines.fp8_microseconds if is_dense else partial(cusparselt.microseconds, is_fp8=True)
                )
                theirs = baseline(*shape)
                line += f"{theirs / float(found[5]):.0%} of {'cuBLAS' if is_dense else 'cuSPARSELt'} ({theirs:.1f} µs)"
            print(line)

    def layers(self) -> None:
        print(table := self.time_kernels("layers"))
        for tokens in (1, 16):
            row = next(line.split() for line in table.splitlines() if line.split()[:1] == [str(tokens)])
            ours, theirs = float(row[INT4_COLUMN]), pytorch_baselines.int4_block_microseconds(tokens)
            print(f"int4, {tokens} tokens: {ours} µs, PyTorch {theirs:.1f}: {theirs / ours:.2f}x")

    def experts(self) -> None:
        for line in self.time_kernels("GroupedLinear").splitlines():
            if found := re.search(r"(\d{4,}) x (\d+) x (\d+), (\d+) experts +([\d.]+)", line):
                theirs = pytorch_baselines.grouped_microseconds(*map(int, found.groups()[:4]))
                line += f"{theirs / float(found[5]):.0%} of dense _grouped_mm ({theirs:.1f} µs)"
            print(line, flush=True)
        self.job(self.model("30b-a3b", 4), "quantize --effort fast --max-memory 24GiB")
        # The difference between two depths is the time of the blocks.
        for blocks in (1, 4):
            self.decoding(self.model("30b-a3b", blocks))

    def decoding(self, model: Path) -> None:
        subprocess.run([self.program, "bench", model, "-q"], check=True)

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
            elif part == "fp8":
                bench.fp8()
            elif part == "layers":
                bench.layers()
            elif part == "decoding":
                bench.decoding(bench.model("7b", arguments.blocks))
            elif part in ("fast", "balanced"):
                bench.against_sparsegpt(bench.model("7b", arguments.blocks), f"--effort {part}", "cuda")
            elif part == "quantize":
                for effort in ("fast", "balanced"):
                    bench.job(bench.model("7b", arguments.blocks), f"quantize --effort {effort}")
            elif part == "experts":
                bench.experts()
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
