"""Measures the KV tiers under `transformers` or `vllm`. Run it on idle cores:

python -m scripts.benchmark_tiers BACKEND
"""

import asyncio
import itertools
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from scripts.benchmark import ROUNDS, report, tokens_per_s
from tests.support.engines import VLLM
from tests.support.models import model_dir
from tests.support.server import Server, wait_until
from tests.support.tiers import ask, counted, disk_flags, overlap, prompt_of

PREFIX, QUESTION, BLOCK = 1500, 8, 32
BLOCKS = PREFIX // BLOCK
BLOCK_BYTES = 1_474_560
HOST_BYTES = (2 * BLOCKS + 2) * BLOCK_BYTES  # two prompts, where the engine's cache holds one


def serve(backend: str, cache_blocks: int, *flags: object) -> Server:
    model = model_dir(weights=True)
    flags = (*flags, "--block-size", BLOCK, "--max-model-len", PREFIX + BLOCK)
    if backend == "transformers":
        return Server(model, "--backend", backend, "--num-blocks", cache_blocks, *flags)
    cache = ("--kv-cache-memory-bytes", (cache_blocks + 1) * BLOCK_BYTES)
    return Server(model, *VLLM.chosen, *VLLM.flags, *cache, *flags, env=VLLM.env)


def first_token_s(server: Server, prefix: list[int], question: int, cached: int) -> float:
    started = time.perf_counter()
    assert ask(server, prefix + [question] * QUESTION, max_tokens=1)[1] == cached
    return time.perf_counter() - started


def leave_the_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_copy_s(size: int) -> float:
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    started = time.perf_counter()
    target[:] = source
    return time.perf_counter() - started


def measure_loads(backend: str, folder: Path) -> None:
    samples: defaultdict[str, list[float]] = defaultdict(list)
    prefixes = (prompt_of(n, PREFIX) for n in itertools.count())
    tiers = ("--dyn-kv-host-size", f"{HOST_BYTES}B", *disk_flags(folder, "4GiB"))
    with serve(backend, BLOCKS + 2, *tiers) as server:
        server.ready()
        for _ in range(1 + ROUNDS):
            before = server.workers()[0]["ranks"][0]["tiers"].get("host", defaultdict(float))
            oldest, middle, _ = three = list(itertools.islice(prefixes, 3))
            computed_s = []
            for prefix in three:
                computed_s.append(first_token_s(server, prefix, 1, cached=0))
                saved = counted(server, "host", "saved_blocks") // BLOCKS * BLOCKS
                wait_until(lambda: counted(server, "disk", "saved_blocks") >= saved)  # noqa: B023
            wait_until(
                lambda: (
                    counted(server, "disk", "saved_blocks") >= before["saved_blocks"] + 3 * BLOCKS
                )
            )
            leave_the_page_cache(folder)
            for tier, prefix in (("host", middle), ("disk", oldest)):
                assert overlap(server, prefix)[tier] >= (BLOCKS - 2) * BLOCK
                loaded_s = first_token_s(server, prefix, 2, cached=BLOCKS * BLOCK)
                samples[f"first token from {tier}, sooner by"].append(min(computed_s) / loaded_s)
            after = server.workers()[0]["ranks"][0]["tiers"]["host"]
            for name, size in (("load", "loaded_bytes"), ("save", "saved_bytes")):
                rate = (after[f"{name}_seconds"] - before[f"{name}_seconds"]) / (
                    after[size] - before[size]
                )
                plain = plain_copy_s(BLOCKS * BLOCK_BYTES) / (BLOCKS * BLOCK_BYTES)
                samples[f"host {name} over a plain copy"].append(rate / plain)
    for name, values in samples.items():
        report(name, values[1:], "times")  # the first round touches the memory


def measure_costs(backend: str, folder: Path) -> None:
    size = 512 * 2**20
    tiers = ("--dyn-kv-host-size", f"{size}B", *disk_flags(folder, "1GiB"))
    with serve(backend, 80) as plain, serve(backend, 80, *tiers) as tiered:
        servers = [plain.ready(), tiered.ready()]
        ratios = []
        for n in range(2 * ROUNDS):
            order = servers[:: 1 if n % 2 else -1]
            rates = {s: asyncio.run(tokens_per_s(s.url, 8, 200, 64)) for s in order}
            ratios.append(rates[tiered] / rates[plain])
        assert tiered.total("host_blocks") == size // BLOCK_BYTES
        used = [sum(p.memory_full_info().pss for p in s.descendants()) for s in servers]
    report("throughput with no reuse, over no tiers", ratios, "times")
    report("added memory, over the full host tier", [(used[1] - used[0]) / size], "times")


if __name__ == "__main__":
    for measure in (measure_loads, measure_costs):
        with tempfile.TemporaryDirectory() as folder:
            measure(sys.argv[1], Path(folder))
