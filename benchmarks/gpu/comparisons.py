"""Measures dyn beside `vllm serve`. Each comparison prints a table and returns missed targets."""

import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.gpu.servers import MODEL_NAME, CheckFailed, Launcher, Server, cached_tokens, run_dyn

TARGET_RATIO = 0.98


@dataclass(frozen=True)
class Model:
    label: str
    folder: Path
    flags: Sequence[str]


@dataclass(frozen=True)
class Plan:
    streams: Sequence[int]
    rounds: int
    api_server_count: int
    prefix_tokens: int
    host_gib: int


@dataclass(frozen=True)
class Measurement:
    """The medians of one server's rounds at one number of streams."""

    tokens_per_s: float
    first_token_ms: float
    inter_token_p99_ms: float
    tokens_per_step: float
    core_cpu_ms_per_step: float


def compare_throughput(launcher: Launcher, model: Model, plan: Plan) -> list[str]:
    servers = {"dyn": (), "vllm serve": ()}
    if plan.api_server_count > 1:
        servers[f"vllm serve -asc {plan.api_server_count}"] = ("-asc", plan.api_server_count)
    results, missed = {}, []
    for name, flags in servers.items():
        label, flags = f"{model.label} {name}", (*model.flags, *flags)
        with launcher.serve(label, model.folder, *flags, plain_vllm=name != "dyn") as server:
            results[name] = {n: _measure(server, n, plan.rounds) for n in plan.streams}
    columns = "tokens/s  dyn/this  first ms  p99 gap ms  tokens/step  core ms/step"
    print(f"\n{model.label:8}{'server':22}{columns}")
    for streams in plan.streams:
        ours = results["dyn"][streams]
        for name in servers:
            this = results[name][streams]
            ratio = ours.tokens_per_s / this.tokens_per_s
            print(
                f"{streams:<8}{name:22}{this.tokens_per_s:8.0f}{ratio:10.2f}"
                f"{this.first_token_ms:10.0f}{this.inter_token_p99_ms:12.1f}"
                f"{this.tokens_per_step:13.1f}{this.core_cpu_ms_per_step:14.2f}"
            )
            where = f"{model.label}, {streams} streams, against {name}"
            if ratio < TARGET_RATIO:
                missed.append(f"{where}: {ratio:.2f} of its tokens per second")
            if ours.inter_token_p99_ms > this.inter_token_p99_ms:
                missed.append(f"{where}: a longer p99 between tokens")
    return missed


def compare_tiers(launcher: Launcher, model: Model, plan: Plan) -> list[str]:
    """The engine's cache holds one and a half prefixes, so each prefix evicts the last."""
    blocks = plan.prefix_tokens * 3 // 2 // 32
    flags = (*model.flags, "--block-size", 32, "--num-gpu-blocks-override", blocks)
    flags += ("--max-model-len", plan.prefix_tokens + 32)
    streams = max(1, plan.prefix_tokens // 512)  # their requests all fit in that cache
    servers = {
        "dyn": (),
        "dyn host tier": ("--dyn-kv-host-size", f"{plan.host_gib}GiB"),
        "vllm offloading": ("--kv-offloading-size", plan.host_gib),
    }
    rates, first_ms = {}, {}
    print(f"\n{model.label:22}evicted prefix: first ms  cached  no reuse: tokens/s")
    for name, own in servers.items():
        label, is_vllm = f"{model.label} tiers {name}", name.startswith("vllm")
        with launcher.serve(label, model.folder, *flags, *own, plain_vllm=is_vllm) as server:
            first_ms[name], cached = _time_evicted_prefix(server, plan)
            rates[name] = _measure(server, streams, plan.rounds).tokens_per_s
        print(f"{name:22}{first_ms[name]:24.1f}{cached:8}{rates[name]:20.0f}")
    missed = []
    if first_ms["dyn host tier"] > first_ms["vllm offloading"]:
        missed.append(f"{model.label}: a later first token from host than --kv-offloading-size")
    if (ratio := rates["dyn host tier"] / rates["dyn"]) < TARGET_RATIO:
        missed.append(f"{model.label}: {ratio:.2f} of the throughput without a host tier")
    return missed


def _time_evicted_prefix(server: Server, plan: Plan) -> tuple[float, int]:
    prompts = [Random(n).choices(range(1000, 20000), k=plan.prefix_tokens + 1) for n in range(4)]
    for prompt in prompts:
        server.complete(prompt, max_tokens=1)
    times, cached = [], []
    for prompt in prompts * plan.rounds:
        time.sleep(0.2)  # so that no earlier save is still running
        started = time.perf_counter()
        cached.append(cached_tokens(server.complete(prompt, max_tokens=1)))
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times), min(cached)


def _measure(server: Server, streams: int, rounds: int) -> Measurement:
    def read_counters() -> tuple[float, float]:
        return server.metric("vllm:iteration_tokens_total_count"), server.engine_core_cpu_s()

    _bench(server, streams, streams, seed=streams * 100)  # a warm-up at this batch size
    rows = []
    for n in range(1, rounds + 1):
        steps_before, cpu_before = read_counters()
        result = _bench(server, streams, max(6, 4 * streams), seed=streams * 100 + n)
        steps_after, cpu_after = read_counters()
        steps = max(1, steps_after - steps_before)
        latencies = result["first_token_ms"]["p50"], result["inter_token_ms"]["p99"]
        per_step = result["output_tokens"] / steps, 1000 * (cpu_after - cpu_before) / steps
        rows.append((result["output_tokens_per_s"], *latencies, *per_step))
    return Measurement(*map(statistics.median, zip(*rows, strict=True)))


def _bench(server: Server, streams: int, requests: int, seed: int) -> dict:
    """Responses vary in length, so that new requests arrive while the others are decoding."""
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
