"""Measures the KV tiers under `transformers` or `vllm`. Run it on idle cores:

python -m scripts.benchmark_tiers BACKEND [loads] [costs]

`DYN_TEST_GPUS=0` puts `transformers` on that GPU.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice, permutations
from pathlib import Path

import numpy as np

from benchmarks.overhead import ROUNDS, report, tokens_per_s
from tests.support.engines import VLLM
from tests.support.models import model_dir
from tests.support.server import Server, wait_until
from tests.support.tiers import ask, disk_flags, overlap, prompt_of, wait_for_count

PREFIX, QUESTION, BLOCK = 1500, 3, 32
BLOCKS = PREFIX // BLOCK
BLOCK_BYTES = 1_474_560
COST_ROUNDS = 36
HOST_BYTES = (2 * BLOCKS + 2) * BLOCK_BYTES  # two prompts, where the engine's cache holds one


def serve(backend: str, cache_blocks: int, *flags: object) -> Server:
    model = model_dir(weights=True)
    flags = (*flags, "--block-size", BLOCK, "--max-model-len", PREFIX + BLOCK)
    if backend == "transformers":
        flags = (*flags, "--dtype", "float32")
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


def one_round(server: Server, number: int, folder: Path) -> dict[str, float]:
    """Of three new prompts, the first ends up on disk alone and the second in host memory."""
    before, ratios, computed_s = host_counts(server), {}, []
    prefixes = [prompt_of(3 * number + n, PREFIX) for n in range(3)]
    for n, prefix in enumerate(prefixes, 3 * number + 1):
        computed_s.append(first_token_s(server, prefix, 1, cached=0))
        wait_for_count(server, "disk", "saved_blocks", n * BLOCKS)
    leave_the_page_cache(folder)
    for tier, prefix in (("host", prefixes[1]), ("disk", prefixes[0])):
        assert overlap(server, prefix)[tier] >= (BLOCKS - 2) * BLOCK
        loaded_s = first_token_s(server, prefix, 2, cached=BLOCKS * BLOCK)
        ratios[f"first token from {tier}, sooner by"] = min(computed_s) / loaded_s
    # The counts come with heartbeats, which a GPU outruns.
    wait_until(lambda: (host_counts(server) - before)["loaded_blocks"] >= 2 * (BLOCKS - 2))
    spent = host_counts(server) - before
    plain = plain_copy_s(BLOCKS * BLOCK_BYTES) / (BLOCKS * BLOCK_BYTES)
    for name, size in (("load", "loaded_bytes"), ("save", "saved_bytes")):
        ratios[f"host {name} over a plain copy"] = spent[f"{name}_seconds"] / spent[size] / plain
    return ratios


def host_counts(server: Server) -> Counter[str]:
    return Counter(server.workers()[0]["ranks"][0]["tiers"].get("host"))


def measure_loads(backend: str, folder: Path) -> None:
    tiers = ("--dyn-kv-host-size", f"{HOST_BYTES}B", *disk_flags(folder, "4GiB"))
    with serve(backend, BLOCKS + 2, *tiers) as server:
        # The first round is also the first use of the memory.
        _, *rounds = [one_round(server.ready(), n, folder) for n in range(1 + ROUNDS)]
    for name in rounds[0]:
        report(name, [ratios[name] for ratios in rounds], "times")


def measure_costs(backend: str, folder: Path) -> None:
    size = 512 * 2**20
    tiers = ("--dyn-kv-host-size", f"{size}B", *disk_flags(folder, "1GiB"))
    with (
        serve(backend, 80) as plain,
        serve(backend, 80, *tiers) as tiered,
        serve(backend, 80) as control,
    ):
        servers = [plain.ready(), tiered.ready(), control.ready()]
        rounds = [
            {server: asyncio.run(tokens_per_s(server.url, 8, 200, 64)) for server in order}
            for order in islice(cycle(permutations(servers)), COST_ROUNDS)
        ]
        assert tiered.total("host_blocks") == size // BLOCK_BYTES
        used = [sum(p.memory_full_info().pss for p in s.descendants()) for s in servers]
    for name, server in (("tiers", tiered), ("a second server without", control)):
        ratios = [rates[server] / rates[plain] for rates in rounds]
        report(f"throughput with no reuse: {name}", ratios, "times")
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        print(f"  mean {statistics.mean(ratios):.3f}, standard error {error:.3f}")
    report("added memory, over the full host tier", [(used[1] - used[0]) / size], "times")


if __name__ == "__main__":
    for measure in (measure_loads, measure_costs):
        if not sys.argv[2:] or measure.__name__.removeprefix("measure_") in sys.argv:
            with tempfile.TemporaryDirectory() as folder:
                measure(sys.argv[1], Path(folder))
