"""Takes the measures that its arguments name, or all. Run it on idle cores."""

import asyncio
import contextlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from dyn_cli.core.grammar import GRAMMAR_BACKENDS
from dyn_cli.core.request import ChatContext, Decoding
from dyn_cli.processing.parsers.formats import TOOL_FORMATS
from dyn_cli.processing.parsers.output_parser import build_output_parser
from dyn_cli.processing.parsers.reasoning import HarmonyFormat
from dyn_cli.processing.parsers.tool_calls import ToolFormat

DYN = str(Path(sys.executable).with_name("dyn"))
ROUNDS = 5
START_TIMEOUT_S = 600


@contextlib.contextmanager
def serving(*args: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        ready = Path(folder, "ready.json")
        command = [DYN, "serve", "--port", "0", "--dyn-ready-file", str(ready), *args]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as dyn:
            try:
                deadline = time.monotonic() + START_TIMEOUT_S
                while not ready.exists():
                    if dyn.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"Did not start: {' '.join(command)}")
                    time.sleep(0.02)
                yield json.loads(ready.read_text())["url"]
            finally:
                dyn.terminate()


async def tokens_per_s(
    url: str, streams: int, prompt_words: int, output_tokens: int, **fields: object
) -> float:
    """Output tokens over the whole time, prefill included. No two prompts share a prefix."""

    async def stream(http: httpx.AsyncClient) -> int:
        body = {
            "prompt": " ".join(random.choices(["the", "sea", "fox", "red", "ran"], k=prompt_words)),
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        response = (await http.post("/v1/completions", json=body)).raise_for_status()
        usage_event = response.text.split("data: ")[-2]
        return int(json.loads(usage_event)["usage"]["completion_tokens"])

    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as http:
        start = time.perf_counter()
        counts = await asyncio.gather(*(stream(http) for _ in range(streams)))
        return sum(counts) / (time.perf_counter() - start)


def report(name: str, samples: list[float], unit: str) -> None:
    spread = f"{min(samples):.2f} to {max(samples):.2f}"
    print(f"{name:44} {statistics.median(samples):7.2f} {unit:9} ({spread})")


def measure_help() -> None:
    def seconds(*command: str) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    pairs = [(seconds(DYN, "--help"), seconds(sys.executable, "-c", "")) for _ in range(20)]
    report("dyn --help", [dyn for dyn, _ in pairs], "s")
    report("  over a bare interpreter", [dyn / bare for dyn, bare in pairs], "times")


def measure_batching() -> None:
    with serving("--backend", "transformers") as url:
        rounds = [
            [asyncio.run(tokens_per_s(url, n, 200, 64)) for n in (1, 8)] for _ in range(ROUNDS)
        ]
    report("transformers, 1 stream", [one for one, _ in rounds], "tokens/s")
    report("transformers, 8 streams", [eight for _, eight in rounds], "tokens/s")
    report("  8 streams over 1", [eight / one for one, eight in rounds], "times")


def measure_grammars() -> None:
    """The schema never lets an answer end, so both sides generate the same number of tokens."""
    row = {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
    rows = {"type": "object", "properties": row, "required": [*row], "additionalProperties": False}
    schema = {"type": "array", "items": rows, "minItems": 50}
    with serving("--backend", "transformers") as url:
        for backend, streams in itertools.product(GRAMMAR_BACKENDS, (1, 8)):
            shape = {
                "structured_outputs": {"json": schema, "backend": backend},
                "ignore_eos": False,
            }
            rounds = [
                [asyncio.run(tokens_per_s(url, streams, 8, 64, **f)) for f in (shape, {})]
                for _ in range(1 + ROUNDS)
            ]
            ratios = [held / free for held, free in rounds[1:]]  # the first loads the library
            report(f"{backend} over free decoding, {streams} at once", ratios, "times")


def measure_memory() -> None:
    with serving("--backend", "sim", "--dyn-workers", "2") as url:
        status = httpx.get(f"{url}/dyn/status", trust_env=False).json()
        frontend = psutil.Process(status["frontends"][0]["pid"])
        loaded = []
        for _ in range(ROUNDS):
            asyncio.run(tokens_per_s(url, 64, 4000, 256))
            loaded.append(frontend.memory_info().rss / 2**20)
        report("frontend memory, after 64 streams of 4k", loaded, "MiB")


def measure_parsing() -> None:
    """One call with a long argument, four characters at a time."""

    def seconds_per_piece(fmt: ToolFormat | HarmonyFormat, words: int) -> float:
        text = fmt.example.replace("Oslo", "word " * words)
        tools = [{"type": "function", "function": {"name": "get_weather"}}]
        parser = build_output_parser(Decoding(stop=("STOP",)), ChatContext(tools=tools), fmt)
        start = time.perf_counter()
        for at in range(0, len(text), 4):
            parser.feed(text[at : at + 4])
            parser.take([], None)
        return (time.perf_counter() - start) / (len(text) / 4)

    pairs = [[seconds_per_piece(fmt, n) for n in (1000, 100_000)] for fmt in TOOL_FORMATS]
    report("parsing a piece of a short call", [short * 1e6 for short, _ in pairs], "us")
    report("  of one 100 times longer, over that", [long / short for short, long in pairs], "times")


if __name__ == "__main__":
    for measure in (
        measure_parsing,
        measure_help,
        measure_batching,
        measure_grammars,
        measure_memory,
    ):
        if not sys.argv[1:] or measure.__name__.removeprefix("measure_") in sys.argv:
            measure()
