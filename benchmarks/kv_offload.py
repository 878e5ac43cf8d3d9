"""Measure what offloading the KV cache to host memory and disk gains and costs, on a real engine.

loads  how much sooner the first token comes when the prefix is loaded instead of computed
costs  the throughput and memory that offloading costs when no prefix is reused

For vllm, set DYN_TEST_VLLM_PYTHON. DYN_TEST_GPUS=0 runs transformers on that GPU.
"""

import asyncio
import os
import statistics
import tempfile
import time
from collections import Counter
from itertools import cycle, islice, permutations
from pathlib import Path

import numpy as np

from benchmarks.support.console import (
    MIB,
    ROUNDS,
    add_measurements_argument,
    build_parser,
    print_median,
)
from benchmarks.support.loads import measure_tokens_per_s
from tests.support.engines import VLLM
from tests.support.models import model_dir
from tests.support.server import Server, wait_until
from tests.support.tiers import (
    complete_greedily,
    disk_flags,
    explain_overlap,
    make_prompt,
    wait_for_tier_stat,
)

PREFIX_TOKENS = 1500
QUESTION_TOKENS = 3
BLOCK_SIZE = 32
PREFIX_BLOCKS = PREFIX_TOKENS // BLOCK_SIZE
BLOCK_BYTES = 1_474_560
"""The KV of one block of the test model, in float32."""
COST_ROUNDS = 36


def start_server(backend: str, device_blocks: int, *flags: object) -> Server:
    model = model_dir(weights=True)
    flags = (*flags, "--block-size", BLOCK_SIZE, "--max-model-len", PREFIX_TOKENS + BLOCK_SIZE)
    if backend == "transformers":
        flags = (*flags, "--dtype", "float32")
        return Server(model, "--backend", backend, "--num-blocks", device_blocks, *flags)
    cache_size = ("--kv-cache-memory-bytes", (device_blocks + 1) * BLOCK_BYTES)
    return Server(model, *VLLM.chosen, *VLLM.flags, *cache_size, *flags, env=VLLM.env)


def time_first_token_s(
    server: Server, prefix: list[int], question_token: int, cached_tokens: int
) -> float:
    """Time a prompt of `prefix` and a short question, of which `cached_tokens` must be cached."""
    started = time.perf_counter()
    prompt = prefix + [question_token] * QUESTION_TOKENS
    assert complete_greedily(server, prompt, max_tokens=1)[1] == cached_tokens
    return time.perf_counter() - started


def drop_from_page_cache(disk_dir: Path) -> None:
    os.sync()
    for path in disk_dir.rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_memory_copy_s(num_bytes: int) -> float:
    source, target = np.ones(num_bytes, np.uint8), np.ones(num_bytes, np.uint8)
    started = time.perf_counter()
    target[:] = source
    return time.perf_counter() - started


def read_host_stats(server: Server) -> Counter[str]:
    return Counter(server.workers()[0]["ranks"][0]["tiers"].get("host"))


def run_load_round(server: Server, number: int, disk_dir: Path) -> dict[str, float]:
    """Compute three new prefixes and load two of them back. Return the ratios by their labels.

    The third prefix evicts the others from the device. By then the first is only on disk, and the
    second is in host memory.
    """
    stats_before, ratios, computed_s = read_host_stats(server), {}, []
    prefixes = [make_prompt(3 * number + n, PREFIX_TOKENS) for n in range(3)]
    for prefixes_so_far, prefix in enumerate(prefixes, 3 * number + 1):
        computed_s.append(time_first_token_s(server, prefix, 1, cached_tokens=0))
        wait_for_tier_stat(server, "disk", "saved_blocks", prefixes_so_far * PREFIX_BLOCKS)
    drop_from_page_cache(disk_dir)
    for tier, prefix in (("host", prefixes[1]), ("disk", prefixes[0])):
        assert explain_overlap(server, prefix)[tier] >= (PREFIX_BLOCKS - 2) * BLOCK_SIZE
        loaded_s = time_first_token_s(server, prefix, 2, cached_tokens=PREFIX_BLOCKS * BLOCK_SIZE)
        ratios[f"time to first token, computed / loaded from {tier}"] = min(computed_s) / loaded_s

    # The stats arrive with the worker's heartbeats, and a GPU finishes before the next one.
    loaded_blocks = stats_before["loaded_blocks"] + 2 * (PREFIX_BLOCKS - 2)
    wait_until(lambda: read_host_stats(server)["loaded_blocks"] >= loaded_blocks)
    stats = read_host_stats(server) - stats_before
    prefix_bytes = PREFIX_BLOCKS * BLOCK_BYTES
    copy_s_per_byte = time_memory_copy_s(prefix_bytes) / prefix_bytes
    for transfer, bytes_key in (("load", "loaded_bytes"), ("save", "saved_bytes")):
        s_per_byte = stats[f"{transfer}_seconds"] / stats[bytes_key]
        ratios[f"time per byte, host {transfer} / memory copy"] = s_per_byte / copy_s_per_byte
    return ratios


def measure_loads(backend: str, disk_dir: Path) -> None:
    # The device holds one prompt, and host memory holds two.
    host_bytes = (2 * PREFIX_BLOCKS + 2) * BLOCK_BYTES
    tiers = ("--dyn-kv-host-size", f"{host_bytes}B", *disk_flags(disk_dir, "4GiB"))
    with start_server(backend, PREFIX_BLOCKS + 2, *tiers) as server:
        # Leave out the first round, which pays for touching the host memory's pages.
        _, *rounds = [run_load_round(server.ready(), n, disk_dir) for n in range(1 + ROUNDS)]
    for label in rounds[0]:
        print_median(label, [ratios[label] for ratios in rounds], "times")


def measure_costs(backend: str, disk_dir: Path) -> None:
    """Compare with a server without offloading. A second such server shows the noise."""
    host_bytes = 512 * MIB
    tiers = ("--dyn-kv-host-size", f"{host_bytes}B", *disk_flags(disk_dir, "1GiB"))
    with (
        start_server(backend, 80) as baseline,
        start_server(backend, 80, *tiers) as offloading,
        start_server(backend, 80) as control,
    ):
        servers = [baseline.ready(), offloading.ready(), control.ready()]
        rounds = [
            {server: asyncio.run(measure_tokens_per_s(server.url, 8, 200, 64)) for server in order}
            for order in islice(cycle(permutations(servers)), COST_ROUNDS)
        ]
        assert offloading.total("host_blocks") == host_bytes // BLOCK_BYTES
        memory = {s: sum(p.memory_full_info().pss for p in s.descendants()) for s in servers}
    for name, server in (("offloading", offloading), ("a second baseline", control)):
        ratios = [rates[server] / rates[baseline] for rates in rounds]
        print_median(f"throughput without reuse, {name} / baseline", ratios, "times")
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        print(f"  mean {statistics.mean(ratios):.3f} times, standard error {error:.3f}")
    added_bytes = memory[offloading] - memory[baseline]
    print_median("added memory / size of the full host tier", [added_bytes / host_bytes], "times")


MEASUREMENTS = {"loads": measure_loads, "costs": measure_costs}


def main(argv: list[str]) -> None:
    parser = build_parser("kv-offload", __doc__)
    parser.add_argument("backend", choices=("transformers", "vllm"))
    add_measurements_argument(parser, MEASUREMENTS)
    args = parser.parse_args(argv)
    for name in args.measurements:
        with tempfile.TemporaryDirectory() as disk_dir:
            MEASUREMENTS[name](args.backend, Path(disk_dir))
