"""Measure the prefill/decode split, and the pulls of KV blocks between workers.

latency    the p99 inter-token latency on `sim`, split and unsplit, with long prompts among streams
pulls      the bytes that a pull over loopback TCP moves for each second of CPU time
vllm       the decode worker's CPU time for a long prompt, on real vLLM with dyn's host tiers
vllm-nixl  the same with vLLM's NIXL connector
sglang     the same on real SGLang with Mooncake

The real engines need DYN_TEST_VLLM_PYTHON or DYN_TEST_SGLANG_PYTHON. Their transports listen on
every interface, so they are started in a network namespace.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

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
LONG_PROMPT_TOKENS = 6000
LONG_PROMPT_INTERVAL_S = 0.5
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


def measure_generating_worker(
    engine: RealEngine, rounds: int, *flags: object
) -> tuple[list[float], list[list[int]]]:
    """Return the CPU time that each long prompt costs the worker that generates, and its tokens."""
    seconds, outputs = [], []
    if engine is VLLM:
        flags += ("--max-model-len", 2048)
    with engine.serve(model_dir(weights=True), *flags, env=NIXL_ENV) as server:
        processes = find_generating_processes(server)
        for seed in range(rounds + 1):
            before = read_cpu_s(processes)
            outputs.append(complete_greedily(server, make_prompt(seed, REAL_PROMPT_TOKENS), 2)[0])
            seconds.append(read_cpu_s(processes) - before)
    return seconds[1:], outputs


def find_generating_processes(server: Server) -> list[psutil.Process]:
    (worker,) = (worker for worker in server.workers() if worker["role"] != "prefill")
    root = psutil.Process(worker["pid"])
    return [root, *root.children(recursive=True)]


def compare_decode_cpu(engine: RealEngine, split_flags: tuple, rounds: int) -> None:
    unsplit_s, expected = measure_generating_worker(engine, rounds)
    split_s, found = measure_generating_worker(
        engine, rounds, "--dyn-prefill-workers", 1, *split_flags
    )
    assert found == expected
    print_median(f"{engine}: CPU time of an unsplit worker", unsplit_s, "s")
    print_median(f"{engine}: CPU time of a decode worker", split_s, "s")
    ratios = [a / b for a, b in zip(split_s, unsplit_s, strict=True)]
    print_median(f"{engine}: split over unsplit, with the same tokens", ratios, "times")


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
