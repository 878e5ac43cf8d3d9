"""Load generators: `dyn bench`, and a batch of concurrent completions."""

import asyncio
import json
import random
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import httpx

from benchmarks.support.servers import RunningSystem, read_cpu_s
from tests.support.server import run_dyn

_WORDS_PER_TOKEN = 0.68


class LoadCost(NamedTuple):
    """The CPU time that a server spent on one run of `dyn bench`."""

    frontend_cpu_s: float
    workers_cpu_s: float
    report: dict[str, Any]
    """The JSON that `dyn bench` printed."""


def run_bench(url: str, flags: str) -> dict[str, Any]:
    """Run `dyn bench` against `url` and return its JSON report."""
    result = run_dyn("bench", url, "--json", *flags.split())
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def measure_cpu(system: RunningSystem, flags: str) -> LoadCost:
    """Run `dyn bench` with these flags, none of whose requests may fail."""
    frontend_before, workers_before = read_cpu_s(system.frontends), read_cpu_s(system.workers)
    report = run_bench(system.url, f"--model m --warmup 0 {flags}")
    assert not report["failed"], report
    return LoadCost(
        read_cpu_s(system.frontends) - frontend_before,
        read_cpu_s(system.workers) - workers_before,
        report,
    )


def write_prose(directory: Path) -> Path:
    """Write Python's own help pages to a file for `dyn bench --text`, and return its path.

    Prompts made of a few common words would flatter a tokenizer, which caches words.
    """
    words = (word for topic in topics.values() for word in topic.split() if len(word) < 20)
    path = directory / "prose.txt"
    path.write_text(" ".join(words))
    return path


def estimate_words(tokens: int) -> int:
    """Return how many words of `write_prose`'s text make about this many test model tokens."""
    return round(tokens * _WORDS_PER_TOKEN)


async def measure_tokens_per_s(
    url: str, streams: int, prompt_words: int, output_tokens: int, **fields: object
) -> float:
    """Send `streams` completions at once, and return output tokens per second, prefill included.

    The prompts are random, so no two share a prefix.
    """

    async def complete(http: httpx.AsyncClient) -> int:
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
        counts = await asyncio.gather(*(complete(http) for _ in range(streams)))
        return sum(counts) / (time.perf_counter() - start)
