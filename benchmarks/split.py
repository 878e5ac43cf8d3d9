"""Measure the prefill/decode split, and the pulls of KV blocks between workers.

latency    the p99 inter-token latency on `sim`, split and unsplit, with long prompts among streams
pulls      the bytes that a pull over loopback TCP moves for each second of CPU time
vllm       what a long prompt costs the decode worker, on real vLLM with dyn's host tiers
vllm-nixl  the same with vLLM's NIXL connector
sglang     the same on real SGLang with Mooncake

The real engines need DYN_TEST_VLLM_PYTHON or DYN_TEST_SGLANG_PYTHON. Their transports listen on
every interface, so they are started in a network namespace.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise, takewhile
from operator import attrgetter
from typing import NamedTuple

import psutil

from benchmarks.support.console import (
    MIB,
    add_measurements_argument,
    add_rounds_argument,
    build_parser,
    print_median,
)
from benchmarks.support.loads import run_bench
from benchmarks.support.servers import read_cpu_s
from tests.support.engines import MOONCAKE, NIXL, NIXL_ENV, SGLANG, VLLM, RealEngine
from tests.support.models import model_dir
from tests.support.peers import make_keys, open_peer, save_blocks
from tests.support.server import Server
from tests.support.tiers import complete_greedily, make_prompt

STREAMS = "--warmup 0 -c 16 -n 32 --prompt-tokens 32 --max-tokens 500"
LONG_PROMPT_TOKENS = 2000
LONG_PROMPT_INTERVAL_S = 0.15
REAL_PROMPT_TOKENS = 1025
BLOCK_BYTES = 2 * MIB  # 16 tokens of Llama 3.1 8B
PULLED_BLOCKS = 256
_seeds = count()


def measure_inter_token_ms(server: Server) -> float:
    with ThreadPoolExecutor(16) as clients:
        streams, prompts = clients.submit(run_bench, server.url, STREAMS), []
        while not streams.done():
            prompt = make_prompt(next(_seeds), LONG_PROMPT_TOKENS)
            prompts.append(clients.submit(complete_greedily, server, prompt))
            time.sleep(LONG_PROMPT_INTERVAL_S)
    assert all(prompt.result() for prompt in prompts)
    assert not streams.result()["failed"]
    return streams.result()["inter_token_ms"]["p99"]


def compare_latency(rounds: int) -> None:
    start = partial(Server, model_dir(), "--backend", "sim", "--dyn-kv-host-size", "256MiB")
    with (
        start("--dyn-workers", 4) as unsplit,
        start("--dyn-workers", 3, "--dyn-prefill-workers", 1) as split,
    ):
        servers = split.ready(), unsplit.ready()
        samples = [list(map(measure_inter_token_ms, servers)) for _ in range(rounds)]
    print_median("p99 inter-token latency, 4 workers", [b for _, b in samples], "ms")
    print_median("The same with 1 prefill and 3 decode workers", [a for a, _ in samples], "ms")
    print_median("Split over unsplit", [a / b for a, b in samples], "times")


def measure_pulls(rounds: int) -> None:
    sizes, samples = (PULLED_BLOCKS, [BLOCK_BYTES]), []
    gigabytes = PULLED_BLOCKS * BLOCK_BYTES / 1e9
    with open_peer(*sizes) as (source, address), open_peer(*sizes) as (own, _):
        for name in range(rounds + 1):
            keys = make_keys(PULLED_BLOCKS, f"{name}-")
            save_blocks(source, keys, lambda size: b"k" * size)
            started = time.thread_time(), time.process_time(), time.perf_counter()
            with own.hold_pulled(keys, address) as num_pulled:
                assert num_pulled == PULLED_BLOCKS
            ended = time.thread_time(), time.process_time(), time.perf_counter()
            receiver_s, both_s, wall_s = (b - a for a, b in zip(started, ended, strict=True))
            samples.append(
                [gigabytes / s for s in (receiver_s, both_s - receiver_s, both_s, wall_s)]
            )
    labels = ("the receiver's CPU", "the sender's CPU", "both ends' CPU", "the clock")
    # The first pull also pays for the first touch of each page.
    for label, column in zip(labels, zip(*samples[1:], strict=True), strict=True):
        print_median(f"Pulled for each second of {label}", column, "GB")


class PromptCost(NamedTuple):
    """What one long prompt has cost the worker that generates."""

    token_ids: list[int]
    cpu_s: float
    """The CPU time beyond what the worker uses when idle. NIXL over TCP keeps a thread spinning."""
    pause_s: float
    """The longest gap in another stream, during a second such prompt."""


def measure_generating_worker(engine: RealEngine, rounds: int, *flags: object) -> list[PromptCost]:
    flags += ("--max-model-len", 2048) if engine is VLLM else ("--max-total-tokens", 8192)
    with engine.serve(model_dir(weights=True), *flags, env=NIXL_ENV) as server:
        processes = find_generating_processes(server)
        return [measure_prompt(server, processes, seed) for seed in range(rounds + 1)][1:]


def measure_prompt(server: Server, processes: list[psutil.Process], seed: int) -> PromptCost:
    server.wait_until_idle()
    time.sleep(1)  # The last round's stream may have one more step.
    idle_cpu_s = read_cpu_s(processes)
    time.sleep(1)
    started_cpu_s, started = read_cpu_s(processes), time.perf_counter()
    token_ids, _ = complete_greedily(server, make_prompt(seed, REAL_PROMPT_TOKENS), 2)
    idle_share, duration_s = started_cpu_s - idle_cpu_s, time.perf_counter() - started
    cpu_s = read_cpu_s(processes) - started_cpu_s - idle_share * duration_s
    with (
        server.stream(after=2, ignore_eos=True, max_tokens=900) as events,
        ThreadPoolExecutor() as client,
    ):
        times = [time.perf_counter()]
        response = client.submit(
            complete_greedily, server, make_prompt(-seed - 100, REAL_PROMPT_TOKENS), 2
        )
        for _ in takewhile(lambda _: not response.done(), events):
            times.append(time.perf_counter())
        times.append(time.perf_counter())
    return PromptCost(token_ids, cpu_s, max(b - a for a, b in pairwise(times)))


def find_generating_processes(server: Server) -> list[psutil.Process]:
    (worker,) = (worker for worker in server.workers() if worker["role"] != "prefill")
    root = psutil.Process(worker["pid"])
    return [root, *root.children(recursive=True)]


def compare_decode_cpu(engine: RealEngine, split_flags: tuple, rounds: int) -> None:
    unsplit = measure_generating_worker(engine, rounds)
    split = measure_generating_worker(engine, rounds, "--dyn-prefill-workers", 1, *split_flags)
    assert [cost.token_ids for cost in split] == [cost.token_ids for cost in unsplit]
    for label, read in (("CPU time", attrgetter("cpu_s")), ("pause", attrgetter("pause_s"))):
        print_median(f"{engine}: {label} of an unsplit worker", list(map(read, unsplit)), "s")
        ratios = [read(a) / read(b) for a, b in zip(split, unsplit, strict=True)]
        print_median(f"{engine}: {label} of a decode worker, over that", ratios, "times")


def main(argv: list[str]) -> None:
    measurements = {
        "latency": compare_latency,
        "pulls": measure_pulls,
        "vllm": partial(compare_decode_cpu, VLLM, ("--dyn-kv-host-size", "512MiB")),
        "vllm-nixl": partial(compare_decode_cpu, VLLM, NIXL),
        "sglang": partial(compare_decode_cpu, SGLANG, MOONCAKE),
    }
    parser = build_parser("split", __doc__)
    add_measurements_argument(parser, measurements)
    add_rounds_argument(parser, 3)
    options = parser.parse_args(argv)
    for name in options.measurements:
        measurements[name](options.rounds)
