"""Measure autoscaling on a real trace, the accuracy of `dyn replay`, and the time to wake a model.

`mooncake` needs DYN_TEST_DATA, and `wake` needs DYN_TEST_VLLM_PYTHON. vLLM listens on every
interface, so run `wake` in a network namespace.
"""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random

import httpx
import psutil

from benchmarks.support.console import (
    add_measurements_argument,
    add_rounds_argument,
    build_parser,
    print_median,
)
from tests.support.data import data_file
from tests.support.engines import VLLM
from tests.support.models import model_dir
from tests.support.server import Server, run_dyn, wait_until
from tests.support.tiers import complete_greedily, disk_flags, make_prompt

LOAD_FACTORS = (0.5, 3, 1, 2, 0.3)
MOONCAKE_PHASES_S = (390, 390, 390, 390, 450)
LIVE_PHASES_S = (30,) * len(LOAD_FACTORS)
LIVE_TARGET_S = 1
IDLE_CPU_PERCENT = 10


def replay(trace: Path, *flags: object) -> dict:
    result = run_dyn("replay", trace, "--policy", "kv", "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["results"][0]


def stretch_time(trace_s: float, phases_s: Sequence[float]) -> float | None:
    """Return when a request arrives if each phase plays the trace at its own speed."""
    start_s = 0.0
    for phase_s, factor in zip(phases_s, LOAD_FACTORS, strict=True):
        if trace_s < phase_s * factor:
            return start_s + trace_s / factor
        start_s += phase_s
        trace_s -= phase_s * factor
    return None


def measure_mooncake(directory: Path, _rounds: int) -> None:
    trace = directory / "phases.jsonl"
    with trace.open("w") as file:
        for line in data_file("mooncake/conversation_trace.jsonl").read_text().splitlines():
            request = json.loads(line)
            time_s = stretch_time(request["timestamp"] / 1000, MOONCAKE_PHASES_S)
            if time_s is not None:
                print(json.dumps(request | {"timestamp": 1000 * time_s}), file=file)
    for workers, startup_s in (("1..16", 60), ("1..16", 5), ("5", 0), ("6", 0)):
        result = replay(trace, "--workers", workers, "--startup-s", startup_s)
        print(
            f"--workers {workers} --startup-s {startup_s}: {result['served']} requests, "
            f"{result['mean_workers']:.2f} workers, {result['share_within_target']:.1%} within 5 "
            f"s, p99 {result['first_token_ms']['p99'] / 1000:.0f} s, hits {result['hit_rate']:.1%}",
            flush=True,
        )


async def send_phases(url: str) -> tuple[list[float], list[int]]:
    """Send Poisson arrivals. Return their times to first token, and each second's worker count."""
    random, counts = Random(0), []
    prefixes = [make_prompt(seed, 1024) for seed in range(8)]

    async def ask(delay_s: float, seed: int) -> float:
        prompt = random.choice(prefixes) + make_prompt(seed, random.randint(512, 2048))
        body = {"prompt": prompt, "max_tokens": 40, "ignore_eos": True, "stream": True}
        await asyncio.sleep(delay_s)
        start = time.monotonic()
        async with http.stream("POST", "/v1/completions", json=body) as response:
            times = [time.monotonic() async for _ in response.raise_for_status().aiter_raw()]
        return times[0] - start

    arrivals, trace_s = [], 0.0
    while time_s := stretch_time(trace_s := trace_s + random.expovariate(3), LIVE_PHASES_S):
        arrivals.append(time_s)
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=300, limits=limits, trust_env=False) as http:
        asking = asyncio.gather(*(ask(s, 100 + n) for n, s in enumerate(arrivals)))
        while not (await asyncio.wait([asking], timeout=1))[0]:
            counts.append(len((await http.get("/dyn/status")).json()["workers"]))
        return asking.result(), counts


def measure_prediction(directory: Path, _rounds: int) -> None:
    engine = ("--backend", "sim", "--prefill-tokens-per-s", 4000, "--num-blocks", 8192)
    for workers in ("4", "1..8"):
        trace = directory / f"recorded-{workers}.jsonl"
        own = ("--dyn-workers", workers, "--dyn-record-trace", trace, "--dyn-scale-down-delay", 15)
        with Server(model_dir(), *engine, "--startup-s", 3, *own) as server:
            times_s, counts = asyncio.run(send_phases(server.ready().url))
            server.stop()
        flags = ("--workers", workers, "--scale-down-delay", 15, "--ttft-target-s", LIVE_TARGET_S)
        result = replay(trace, *flags)
        figures = {
            "mean workers": (result["mean_workers"], statistics.mean(counts)),
            f"share within {LIVE_TARGET_S} s": (
                result["share_within_target"],
                statistics.mean(each <= LIVE_TARGET_S for each in times_s),
            ),
            "median TTFT": (result["first_token_ms"]["p50"], 1000 * statistics.median(times_s)),
            "mean TTFT": (result["first_token_ms"]["mean"], 1000 * statistics.mean(times_s)),
        }
        for name, (predicted, live) in figures.items():
            print(
                f"--dyn-workers {workers}, {name}: predicted {predicted:.2f}, live {live:.2f}, "
                f"ratio {predicted / live:.2f}",
                flush=True,
            )


def wait_until_quiet() -> None:
    """Wait until the spare process has imported the engine."""
    wait_until(lambda: psutil.cpu_percent(3) < IDLE_CPU_PERCENT, 300)


def measure_wake(directory: Path, rounds: int) -> None:
    flags = (*VLLM.chosen, *VLLM.flags, "--max-model-len", 2048, "--dyn-kv-host-size", "256MiB")
    prompt, ratios = make_prompt(0, 1000), []
    for n in range(rounds):
        own = ("--dyn-workers", "1..2", *disk_flags(directory / str(n)))
        start = time.monotonic()
        with Server(model_dir(weights=True), *flags, *own, env=VLLM.env) as server:
            complete_greedily(server.ready(), prompt[:8], 1)
            cold_s = time.monotonic() - start
            complete_greedily(server, prompt, 1)
            for command in (("scale", "0..1"), ("unload",)):
                server.command(*command).check_returncode()
            wait_until_quiet()
            start = time.monotonic()
            complete_greedily(server, prompt[:8], 1)
            wake_s = time.monotonic() - start
            cached = complete_greedily(server, prompt, 1)[1] / len(prompt)
        print(f"Cold start {cold_s:.1f} s, wake {wake_s:.1f} s, {cached:.1%} cached", flush=True)
        ratios.append(wake_s / cold_s)
    print_median("Time to the first response after a wake", ratios, "of a cold start")


MEASUREMENTS = {
    "mooncake": measure_mooncake,
    "prediction": measure_prediction,
    "wake": measure_wake,
}


def main(argv: list[str]) -> None:
    parser = build_parser("autoscaling", __doc__)
    add_measurements_argument(parser, MEASUREMENTS)
    add_rounds_argument(parser, 3)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as directory:
        for name in args.measurements:
            MEASUREMENTS[name](Path(directory), args.rounds)
