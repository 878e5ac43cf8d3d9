"""Compare the llamacpp backend's throughput with that of llama-server.

Both load the same GGUF file with the same number of threads. They also run the same machine code,
because the xllamacpp wheel holds llama.cpp's server as well as its library. llama-server runs in
both of its KV cache layouts. The servers take turns in each round, while the others are stopped.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.support.console import add_rounds_argument, build_parser, print_median
from benchmarks.support.servers import RunningSystem, SystemCommands, read_cpu_s, run_system
from tests.support.gguf_models import convert_to_gguf
from tests.support.models import model_dir
from tests.support.server import DYN

SLOTS = 8
CACHE_TOKENS = 16384  # dyn's default for the test model
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
"""llama-server's default sampling."""
WORDS = ["the", "sea", "fox", "red", "ran", "sky", "old", "map", "cup", "day"]  # one token each
STREAMED = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
WARM_UP = {"prompt": "Hello", "max_tokens": 4, **STREAMED}

Json = dict[str, Any]


class Measurement(NamedTuple):
    """The speed of one round's output tokens, prefill included, and the cost in all processes."""

    tokens_per_s: float
    cpu_ms_per_token: float


def list_servers(model: Path, threads: int) -> dict[str, SystemCommands]:
    script = Path(__file__).parent / "support" / "llama_server.py"
    dyn = [DYN, "serve", model, "--served-model-name", "m", "--threads", threads]

    def build_reference(layout: str) -> SystemCommands:
        settings = [threads, SLOTS, CACHE_TOKENS, layout]
        return lambda port: [[*map(str, [sys.executable, script, model, port, *settings])]]

    return {
        "dyn": lambda port: [[*map(str, [*dyn, "--port", port])]],
        "llama-server": build_reference("per-slot"),
        "llama-server --kv-unified": build_reference("unified"),
    }


def plan_streams(args: argparse.Namespace, streams: int) -> list[list[Json]]:
    """Return the requests that each stream sends, one after another. No two share a prefix."""

    def build_request(prompt_words: int, max_tokens: int) -> Json:
        return {
            "prompt": " ".join(random.choices(WORDS, k=prompt_words)),
            "max_tokens": max_tokens,
            **STREAMED,
            **(SAMPLED if args.sample else {"temperature": 0}),
        }

    sizes = (args.prompt_words, args.max_tokens)
    if not args.staggered:
        return [[build_request(*sizes)] for _ in range(streams)]
    return [
        [build_request(*(random.randint(1, size) for size in sizes)) for _ in range(2)]
        for _ in range(streams)
    ]


async def run_streams(url: str, plan: list[list[Json]]) -> tuple[int, float]:
    """Return the number of output tokens, and the seconds until the last stream ended."""

    async def run_stream(requests: list[Json]) -> int:
        num_tokens = 0
        for body in requests:
            response = (await http.post("/v1/completions", json=body)).raise_for_status()
            usage_event = json.loads(response.text.split("data: ")[-2])
            num_tokens += usage_event["usage"]["completion_tokens"]
        return num_tokens

    limits = httpx.Limits(max_keepalive_connections=0)  # llama-server closes one after a stream
    async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as http:
        started = time.perf_counter()
        counts = await asyncio.gather(*map(run_stream, plan))
        return sum(counts), time.perf_counter() - started


def measure(system: RunningSystem, plan: list[list[Json]]) -> Measurement:
    """Resume a stopped server for one round of requests."""
    processes = [p for root in system.roots for p in (root, *root.children(recursive=True))]
    system.send_signal(signal.SIGCONT)
    cpu_before_s = read_cpu_s(processes)
    num_tokens, elapsed_s = asyncio.run(run_streams(system.url, plan))
    cpu_s = read_cpu_s(processes) - cpu_before_s
    system.send_signal(signal.SIGSTOP)
    return Measurement(num_tokens / elapsed_s, 1000 * cpu_s / num_tokens)


def print_rounds(streams: int, rounds: list[dict[str, Measurement]]) -> None:
    print(f"\nStreams: {streams}")
    for field, unit in (("tokens_per_s", "tokens/s"), ("cpu_ms_per_token", "CPU ms/token")):
        samples = {name: [getattr(each[name], field) for each in rounds] for name in rounds[0]}
        for name, values in sorted(samples.items()):
            print_median(f"{unit}: {name}", values, "")
        for name in sorted(samples.keys() - {"dyn"}):
            ratios = [a / b for a, b in zip(samples["dyn"], samples[name], strict=True)]
            print_median(f"{unit}: dyn / {name}", ratios, "times")


def main(argv: list[str]) -> None:
    parser = build_parser("llamacpp", __doc__)
    parser.add_argument("model", nargs="?", type=Path, help="default: the test model, as Q8_0")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--streams", type=int, nargs="+", default=[1, SLOTS], choices=range(1, SLOTS + 1)
    )
    parser.add_argument("--prompt-words", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--sample", action="store_true", help=f"sample with {SAMPLED}")
    parser.add_argument(
        "--staggered",
        action="store_true",
        help="each stream sends two requests of random lengths, up to those above",
    )
    add_rounds_argument(parser)
    args = parser.parse_args(argv)
    with contextlib.ExitStack() as stack:
        scratch_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = args.model or convert_to_gguf(
            model_dir(weights=True), scratch_dir / "model.gguf", "Q8_0"
        )
        systems = {}
        for name, commands in list_servers(model, args.threads).items():
            systems[name] = stack.enter_context(run_system(commands))
            measure(systems[name], [[WARM_UP]] * SLOTS)
        for streams in args.streams:
            rounds = []
            for number in range(args.rounds):
                plan = plan_streams(args, streams)
                order = reversed(systems) if number % 2 else systems
                rounds.append({name: measure(systems[name], plan) for name in order})
            print_rounds(streams, rounds)
    print(f"Load average: {os.getloadavg()[0]:.1f}")
