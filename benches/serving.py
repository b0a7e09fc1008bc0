"""Times `tb-prune serve` under load, beside what `bench` predicts for the same work and beside other engines.

python benches/serving.py MODEL --clients 64 --transformers DENSE_FOLDER
python benches/serving.py MODEL.gguf --clients 4 --llama-server llama-server

Prompts are random token ids, so none shares a prefix. Their lengths, and those of the answers, run from half the given
mean to one and a half times it. Each client sends its next request as soon as it has read the last answer.
"""

import argparse
import json
import random
import shlex
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import pairwise
from typing import Any

# A prompt, and the number of tokens to write.
Request = tuple[list[int], int]


def requests(seed: int, count: int, prompt: int, answer: int) -> list[Request]:
    rng = random.Random(seed)

    def about(mean: int) -> int:
        return rng.randint((mean + 1) // 2, mean * 3 // 2)

    return [(rng.choices(range(300, 700), k=about(prompt)), about(answer)) for _ in range(count)]


@contextmanager
def server(command: list[str]) -> Iterator[int]:
    """Runs a server, and gives its port once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=quiet, stderr=quiet
    ) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    raise SystemExit(f"{shlex.join(command)} failed; run it to see why")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def is_healthy(port: int) -> bool:
    with suppress(ConnectionError):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def send(port: int, request: Request) -> list[float]:
    """The time of sending, and then that of each piece of text."""
    body = {"prompt": request[0], "max_tokens": request[1], "temperature": 0, "ignore_eos": True, "stream": True}
    connection, times, written = HTTPConnection("127.0.0.1", port), [time.perf_counter()], None
    connection.request("POST", "/v1/completions", json.dumps(body | {"stream_options": {"include_usage": True}}))
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            times += [time.perf_counter() for choice in chunk["choices"] if choice["text"]]
            written = chunk["usage"]["completion_tokens"] if chunk.get("usage") else written
    if written != request[1]:
        raise SystemExit(f"the server wrote {written} tokens of {request[1]}")
    return times


def served_rate(name: str, command: list[str], work: list[Request], clients: int) -> float:
    """Prints a server's latencies, and gives the tokens that it writes in a second."""
    # Threads would wait for the interpreter, and so see their tokens late.
    with server(command) as port, ProcessPoolExecutor(clients) as pool:
        # Kernels are loaded, and graphs made, as batches of each size first come up.
        list(pool.map(partial(send, port), [([index + 1] * 70, 3 + 2 * index) for index in range(clients)]))
        start = time.perf_counter()
        all_times = list(pool.map(partial(send, port), work))
        rate = sum(count for _, count in work) / (time.perf_counter() - start)
    waits = [[1000 * (later - earlier) for earlier, later in pairwise(times)] for times in all_times]
    first, between = (
        "{49:.1f} ms (99th percentile {98:.1f})".format(*statistics.quantiles(own, n=100, method="inclusive"))
        for own in ([wait for own in waits for wait in own[:1]], [wait for own in waits for wait in own[1:]])
    )
    print(
        f"{name}: {rate:.1f} tokens a second; median to the first token {first}, between tokens {between}", flush=True
    )
    return rate


def predicted_rate(arguments: argparse.Namespace, work: list[Request]) -> float:
    """What the work would come to at `bench`'s rates of prefill, and of decoding a full batch at the mean context."""
    flags = f"--batch {arguments.clients} --context {arguments.prompt + arguments.answer // 2} --weights int4 --json -q"
    found = json.loads(subprocess.check_output([arguments.program, "bench", arguments.model, *flags.split()]))
    formats: dict[str, Any] = {own["format"]: own for own in found["formats"]}
    own = formats.get("stored", formats["2:4" if arguments.sparse else "dense"])
    read, written = sum(len(prompt) for prompt, _ in work), sum(count for _, count in work)
    return float(
        written / (read / own["prefill_tokens_per_second"] + written / own["decoding"][0]["tokens_per_second"])
    )


def transformers_rate(folder: str, work: list[Request], batch: int) -> float:
    """Batched `generate`, in which a batch is padded to its longest prompt and runs to its longest answer."""
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # On an H200 the baseline timed out with cuDNN's attention, and finished without it.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)

    def generate(part: list[Request]) -> None:
        width, most = max(len(prompt) for prompt, _ in part), max(count for _, count in part)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in part], device=device)
        lengths = {"min_new_tokens": most, "max_new_tokens": most}
        model.generate(ids, attention_mask=(ids != 0).long(), do_sample=False, pad_token_id=0, **lengths).cpu()

    generate([(prompt, 4) for prompt, _ in work[:batch]])
    start = time.perf_counter()
    for first in range(0, len(work), batch):
        generate(work[first : first + batch])
    return sum(count for _, count in work) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=8, help="for each client")
    parser.add_argument("--prompt", type=int, default=512, help="mean tokens")
    parser.add_argument("--answer", type=int, default=128, help="mean tokens")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--sparse", action="store_true", help="the model is 2:4, and not quantized")
    parser.add_argument("--program", default="target/release/tb-prune")
    parser.add_argument("--llama-server", metavar="COMMAND")
    parser.add_argument("--transformers", metavar="FOLDER")
    arguments = parser.parse_args()
    clients, ratios = arguments.clients, dict[str, list[float]]()
    for seed in range(arguments.rounds):
        work = requests(seed, clients * arguments.requests, arguments.prompt, arguments.answer)
        command = [arguments.program, "serve", arguments.model, "--max-batch", str(clients)]
        ours, others = served_rate("tb-prune", command, work, clients), {"bench": predicted_rate(arguments, work)}
        if arguments.llama_server:
            context = clients * 2 * (arguments.prompt + arguments.answer)
            command = [
                *shlex.split(arguments.llama_server),
                "-m",
                arguments.model,
                *f"-np {clients} -c {context}".split(),
            ]
            others["llama-server"] = served_rate("llama-server", command, work, clients)
        if arguments.transformers:
            # Its batches all take about as long, so two are enough.
            others["transformers"] = transformers_rate(arguments.transformers, work[: 2 * clients], clients)
        for name, theirs in others.items():
            ratios.setdefault(name, []).append(ours / theirs)
    for name, own in ratios.items():
        print(f"over {name}: {statistics.median(own):.2f}x ({min(own):.2f} to {max(own):.2f})")


if __name__ == "__main__":
    main()
