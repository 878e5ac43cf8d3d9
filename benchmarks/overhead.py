"""Measure single parts of dyn.

parsing   the time to parse a streamed tool call, in every format
help      the time that `dyn --help` takes
batching  the transformers backend's throughput with 1 and 8 streams
grammars  the throughput that structured output costs on the transformers backend
memory    the frontend's memory under long prompts
"""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.support.console import (
    MIB,
    ROUNDS,
    add_measurements_argument,
    build_parser,
    print_median,
)
from benchmarks.support.loads import measure_tokens_per_s
from benchmarks.support.servers import START_TIMEOUT_S
from dyn_cli.core.grammar import GRAMMAR_BACKENDS
from dyn_cli.core.request import ChatContext, Decoding
from dyn_cli.processing.parsers.formats import TOOL_FORMATS, ToolFormat
from dyn_cli.processing.parsers.output_parser import build_output_parser
from dyn_cli.processing.parsers.reasoning import HarmonyFormat
from dyn_cli.processing.parsers.writing import write_example
from tests.support.server import DYN

CHARS_PER_CHUNK = 4


@contextlib.contextmanager
def serve_default_model(*flags: str) -> Iterator[str]:
    """Run `dyn serve` as a user would, in this process's environment, and yield its URL."""
    with tempfile.TemporaryDirectory() as scratch_dir:
        ready_file = Path(scratch_dir, "ready.json")
        command = [DYN, "serve", "--port", "0", "--dyn-ready-file", str(ready_file), *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as dyn:
            try:
                deadline = time.monotonic() + START_TIMEOUT_S
                while not ready_file.exists():
                    if dyn.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"The server did not start: {' '.join(command)}")
                    time.sleep(0.02)
                yield json.loads(ready_file.read_text())["url"]
            finally:
                dyn.terminate()


def measure_parsing() -> None:
    """Feed the parser one tool call with a long argument, a few characters at a time."""

    def time_per_chunk_s(tool_format: ToolFormat | HarmonyFormat, words: int) -> float:
        text = write_example(tool_format.variants[0]).replace("Oslo", "word " * words)
        context = ChatContext(tools=[{"type": "function", "function": {"name": "get_weather"}}])
        parser = build_output_parser(Decoding(stop=("STOP",)), context, tool_format)
        start = time.perf_counter()
        for offset in range(0, len(text), CHARS_PER_CHUNK):
            parser.feed(text[offset : offset + CHARS_PER_CHUNK])
            parser.take([], None)
        return (time.perf_counter() - start) / (len(text) / CHARS_PER_CHUNK)

    pairs = [[time_per_chunk_s(fmt, words) for words in (1000, 100_000)] for fmt in TOOL_FORMATS]
    label = f"time to parse {CHARS_PER_CHUNK} characters of a 1,000-word tool call"
    print_median(label, [short * 1e6 for short, _ in pairs], "us")
    print_median("  100,000 words / 1,000", [long / short for short, long in pairs], "times")


def measure_help() -> None:
    def time_s(*command: str) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    pairs = [(time_s(DYN, "--help"), time_s(sys.executable, "-c", "")) for _ in range(20)]
    print_median("time for dyn --help", [dyn for dyn, _ in pairs], "s")
    print_median("  dyn --help / starting Python", [dyn / bare for dyn, bare in pairs], "times")


def measure_batching() -> None:
    with serve_default_model("--backend", "transformers") as url:
        rounds = [
            [asyncio.run(measure_tokens_per_s(url, streams, 200, 64)) for streams in (1, 8)]
            for _ in range(ROUNDS)
        ]
    print_median("transformers throughput, 1 stream", [one for one, _ in rounds], "tokens/s")
    print_median("transformers throughput, 8 streams", [eight for _, eight in rounds], "tokens/s")
    print_median("  8 streams / 1", [eight / one for one, eight in rounds], "times")


def measure_grammars() -> None:
    # The schema is too long to complete, so both sides generate the same number of tokens.
    fields = {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
    person = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    schema = {"type": "array", "items": person, "minItems": 50}

    def measure_ratio(backend: str, streams: int) -> float:
        constraint = {"json": schema, "backend": backend}
        constrained = asyncio.run(
            measure_tokens_per_s(
                url, streams, 8, 64, structured_outputs=constraint, ignore_eos=False
            )
        )
        return constrained / asyncio.run(measure_tokens_per_s(url, streams, 8, 64))

    with serve_default_model("--backend", "transformers") as url:
        for backend, streams in itertools.product(GRAMMAR_BACKENDS, (1, 8)):
            # Leave out the first round, which loads the grammar library.
            _, *ratios = [measure_ratio(backend, streams) for _ in range(1 + ROUNDS)]
            label = f"throughput at concurrency {streams}, {backend} / unconstrained"
            print_median(label, ratios, "times")


def measure_memory() -> None:
    with serve_default_model("--backend", "sim", "--dyn-workers", "2") as url:
        status = httpx.get(f"{url}/dyn/status", trust_env=False).json()
        frontend = psutil.Process(status["frontends"][0]["pid"])
        sizes_mib = []
        for _ in range(ROUNDS):
            asyncio.run(measure_tokens_per_s(url, 64, 4000, 256))
            sizes_mib.append(frontend.memory_info().rss / MIB)
    print_median("frontend memory after 64 streams with 4k-token prompts", sizes_mib, "MiB")


MEASUREMENTS = {
    "parsing": measure_parsing,
    "help": measure_help,
    "batching": measure_batching,
    "grammars": measure_grammars,
    "memory": measure_memory,
}


def main(argv: list[str]) -> None:
    parser = build_parser("overhead", __doc__)
    add_measurements_argument(parser, MEASUREMENTS)
    for name in parser.parse_args(argv).measurements:
        MEASUREMENTS[name]()
