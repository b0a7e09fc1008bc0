"""Times tb-prune and llama.cpp in turns, on the CPU and the same GGUF file, and prints the ratio of each pair.

python benches/llama_cpp.py MODEL.gguf

llama.cpp must be built for this CPU's vector instructions, as its own releases and Debian's package are.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
from pathlib import Path

# `tb-prune bench` decodes so many tokens after so long a context.
STEPS, CONTEXT = 32, 128
PROMPT = 128


def ours(program: str, model: Path, threads: int) -> tuple[float, float]:
    """Tokens a second of prefill and of decoding, with the weights as the file has them."""
    flags = f"--device cpu --weights int4 --batch 1 --prefill {PROMPT} --json -q"
    environment = os.environ | {"RAYON_NUM_THREADS": str(threads)}
    found = json.loads(subprocess.check_output([program, "bench", model, *flags.split()], env=environment))
    (stored,) = (own for own in found["formats"] if own["format"] == "stored")
    return stored["prefill_tokens_per_second"], stored["decoding"][0]["tokens_per_second"]


def theirs(command: str, model: Path, threads: int) -> tuple[float, float]:
    """The same of llama-bench, as the median of three rounds too."""

    def rate(flags: str) -> float:
        arguments = [*shlex.split(command), "-m", str(model), *f"-t {threads} -ngl 0 -r 3 -o json {flags}".split()]
        (found,) = json.loads(subprocess.check_output(arguments, stderr=subprocess.DEVNULL))
        return float(statistics.median(found["samples_ts"]))

    return rate(f"-p {PROMPT} -n 0"), rate(f"-p 0 -n {STEPS} -d {CONTEXT}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--program", default="target/release/tb-prune")
    parser.add_argument("--llama-bench", default="llama-bench")
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    pairs = [
        (ours(arguments.program, model, threads), theirs(arguments.llama_bench, model, threads))
        for _ in range(arguments.pairs)
    ]
    for index, name in enumerate([f"prefill of {PROMPT}", "decoding"]):
        own, other = (statistics.median(pair[side][index] for pair in pairs) for side in (0, 1))
        ratios = [own[index] / other[index] for own, other in pairs]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {own:.1f} tokens a second, llama.cpp {other:.1f}: {spread}")


if __name__ == "__main__":
    main()
