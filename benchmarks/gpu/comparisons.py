"""Speed comparisons with `vllm serve`. Each prints a table and returns the targets it missed."""

import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.gpu.servers import (
    MODEL_NAME,
    CheckFailed,
    GpuServer,
    ServerStarter,
    get_cached_tokens,
    run_dyn,
)

TARGET_RATIO = 0.98
"""The lowest throughput that passes, as a share of the server that dyn is compared with."""


@dataclass(frozen=True)
class BenchmarkModel:
    """A model to measure, with the engine flags that it needs."""

    label: str
    directory: Path
    flags: Sequence[str]


@dataclass(frozen=True)
class ComparisonSettings:
    """The command-line arguments of the same names."""

    streams: Sequence[int]
    rounds: int
    api_server_count: int
    prefix_tokens: int
    host_gib: int


@dataclass(frozen=True)
class ThroughputFigures:
    """The medians of one server's rounds at one number of streams."""

    tokens_per_s: float
    first_token_ms: float
    inter_token_p99_ms: float
    tokens_per_step: float
    core_cpu_ms_per_step: float


def compare_throughput(
    starter: ServerStarter, model: BenchmarkModel, settings: ComparisonSettings
) -> list[str]:
    """Compare output tokens per second and inter-token latency at each number of streams."""
    servers = {"dyn": (), "vllm serve": ()}
    if settings.api_server_count > 1:
        servers[f"vllm serve -asc {settings.api_server_count}"] = (
            "-asc",
            settings.api_server_count,
        )
    results, missed = {}, []
    for name, flags in servers.items():
        label, flags = f"{model.label} {name}", (*model.flags, *flags)
        with starter.serve(label, model.directory, *flags, plain_vllm=name != "dyn") as server:
            results[name] = {
                n: _measure_throughput(server, n, settings.rounds) for n in settings.streams
            }
    columns = "tokens/s  dyn/this   TTFT ms  p99 ITL ms  tokens/step  EngineCore CPU ms/step"
    print(f"\nThroughput of the {model.label} model\n{'streams':8}{'server':22}{columns}")
    for streams in settings.streams:
        ours = results["dyn"][streams]
        for name in servers:
            this = results[name][streams]
            ratio = ours.tokens_per_s / this.tokens_per_s
            print(
                f"{streams:<8}{name:22}{this.tokens_per_s:8.0f}{ratio:10.2f}"
                f"{this.first_token_ms:10.0f}{this.inter_token_p99_ms:12.1f}"
                f"{this.tokens_per_step:13.1f}{this.core_cpu_ms_per_step:24.2f}"
            )
            where = f"{model.label}, {streams} streams, against {name}"
            if ratio < TARGET_RATIO:
                missed.append(f"{where}: dyn has {ratio:.2f} times its throughput")
            if ours.inter_token_p99_ms > this.inter_token_p99_ms:
                missed.append(f"{where}: dyn's p99 inter-token latency is longer")
    return missed


def compare_tiers(
    starter: ServerStarter, model: BenchmarkModel, settings: ComparisonSettings
) -> list[str]:
    """Compare dyn's host tier with vLLM's own offloading, and with no offloading.

    The engine's cache holds one and a half prefixes, so each prefix evicts the one before.
    """
    blocks = settings.prefix_tokens * 3 // 2 // 32
    flags = (*model.flags, "--block-size", 32, "--num-gpu-blocks-override", blocks)
    flags += ("--max-model-len", settings.prefix_tokens + 32)
    streams = max(1, settings.prefix_tokens // 512)  # few enough to fit in the engine's cache
    servers = {
        "dyn": (),
        "dyn host tier": ("--dyn-kv-host-size", f"{settings.host_gib}GiB"),
        "vllm offloading": ("--kv-offloading-size", settings.host_gib),
    }
    rates, ttft_ms = {}, {}
    columns = "TTFT ms of an evicted prefix  cached tokens  tokens/s without reuse"
    print(f"\nKV offloading with the {model.label} model\n{'server':22}{columns}")
    for name, tier_flags in servers.items():
        label, is_vllm = f"{model.label} tiers {name}", name.startswith("vllm")
        with starter.serve(
            label, model.directory, *flags, *tier_flags, plain_vllm=is_vllm
        ) as server:
            ttft_ms[name], cached = _time_evicted_prefix(server, settings)
            rates[name] = _measure_throughput(server, streams, settings.rounds).tokens_per_s
        print(f"{name:22}{ttft_ms[name]:28.1f}{cached:15}{rates[name]:24.0f}")
    missed = []
    if ttft_ms["dyn host tier"] > ttft_ms["vllm offloading"]:
        missed.append(f"{model.label}: the host tier's TTFT is longer than vLLM's offloading's")
    ratio = rates["dyn host tier"] / rates["dyn"]
    if ratio < TARGET_RATIO:
        missed.append(f"{model.label}: the host tier cuts throughput to {ratio:.2f} times")
    return missed


def _time_evicted_prefix(server: GpuServer, settings: ComparisonSettings) -> tuple[float, int]:
    """Return the median time to first token in ms, and the fewest cached tokens of any request."""
    prompts = [
        Random(n).choices(range(1000, 20000), k=settings.prefix_tokens + 1) for n in range(4)
    ]
    for prompt in prompts:
        server.complete(prompt, max_tokens=1)
    times, cached = [], []
    for prompt in prompts * settings.rounds:
        time.sleep(0.2)  # so that no earlier save is still running
        started = time.perf_counter()
        cached.append(get_cached_tokens(server.complete(prompt, max_tokens=1)))
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times), min(cached)


def _measure_throughput(server: GpuServer, streams: int, rounds: int) -> ThroughputFigures:
    def read_counters() -> tuple[float, float]:
        return server.read_metric(
            "vllm:iteration_tokens_total_count"
        ), server.read_engine_core_cpu_s()

    _run_bench(server, streams, streams, seed=streams * 100)  # a warm-up at this batch size
    rows = []
    for n in range(1, rounds + 1):
        steps_before, cpu_before = read_counters()
        result = _run_bench(server, streams, max(6, 4 * streams), seed=streams * 100 + n)
        steps_after, cpu_after = read_counters()
        steps = max(1, steps_after - steps_before)
        latencies = result["first_token_ms"]["p50"], result["inter_token_ms"]["p99"]
        per_step = result["output_tokens"] / steps, 1000 * (cpu_after - cpu_before) / steps
        rows.append((result["output_tokens_per_s"], *latencies, *per_step))
    return ThroughputFigures(*map(statistics.median, zip(*rows, strict=True)))


def _run_bench(server: GpuServer, streams: int, requests: int, seed: int) -> dict:
    """Run `dyn bench` and return its report.

    Responses vary in length, so that new requests arrive while the others are decoding.
    """
    random = Random(seed)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as trace:
        for n in range(requests):
            lengths = {"input_length": 100, "output_length": random.randint(100, 300)}
            print(json.dumps({"timestamp": 0, **lengths, "hash_ids": [n]}), file=trace, flush=True)
        flags = ("--model", MODEL_NAME, "--trace", trace.name, "-c", streams, "--seed", seed)
        result = run_dyn("bench", server.http.base_url, *flags, "--json")
    if result.returncode:
        raise CheckFailed(f"dyn bench failed: {result.stderr.strip()}")
    return json.loads(result.stdout)
