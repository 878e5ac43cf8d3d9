"""Compare dyn's CPU time, latency and memory with NVIDIA Dynamo's.

Each system has two simulated workers, and the systems alternate within each round. A ratio is dyn's
figure divided by Dynamo's, so below 1 is better for dyn.

Dynamo's workers listen on every interface, so run this in a network namespace.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from benchmarks.support.comparison import Figures, Run, compare, copy_model_for_fastokens
from benchmarks.support.console import MIB, add_rounds_argument, build_parser
from benchmarks.support.loads import estimate_words, measure_cpu, write_prose
from benchmarks.support.servers import (
    SystemCommands,
    build_dyn_commands,
    build_dynamo_commands,
    build_vllm_rs_commands,
    run_system,
)
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.manage.address import ServerAddress
from tests.support.models import model_dir
from tests.support.server import HELLO

WORKERS = 2
STREAMING_LOAD = "-c 64 -n 128 --prompt-tokens 22 --max-tokens 256"
SATURATING_LOAD = "-c 1024 -n 1024 --prompt-tokens 22 --max-tokens 256"
"""So many streams that dyn's frontend is busy on two cores, and has its workers merge outputs."""
PROMPT_LOADS = {
    "short request": "-c 16 -n 1000 --prompt-tokens 22",
    "unique 4k prompt": f"-c 4 -n 80 --prompt-tokens {estimate_words(4000)}",
    "4k conversation turn": (
        f"-c 4 -n 160 --prompt-tokens {estimate_words(3650)} "
        f"--turns 10 --turn-tokens {estimate_words(64)}"
    ),
    "shared 4k system prompt": (
        f"-c 4 -n 80 --prefix-tokens {estimate_words(3900)} --prompt-tokens {estimate_words(100)}"
    ),
}


async def time_first_tokens_ms(url: str, *, reconnect: bool) -> list[float]:
    body = msgspec.json.encode({"model": "m", "messages": HELLO, "max_tokens": 4, "stream": True})
    times = []
    with closing(StreamingClient(ServerAddress(url), 60)) as http:
        for _ in range(50):
            response = await http.post("/v1/chat/completions", body)
            times.append(1000 * (response.token_times[0] - response.sent_at))
            if reconnect:
                http.close()
    return times


def measure_streaming(commands: SystemCommands, bench_flags: str) -> Figures:
    """Measure the cost per token, with workers that generate at a realistic speed."""
    with run_system(commands) as system:
        measure_cpu(system, f"{bench_flags} -c 64 -n 64 --max-tokens 8")  # a warm-up
        frontend_s, workers_s, report = measure_cpu(system, f"{bench_flags} {STREAMING_LOAD}")
        busy_s, _, busy_report = measure_cpu(system, f"{bench_flags} {SATURATING_LOAD}")
    tokens = report["output_tokens"]
    return {
        "frontend CPU per token, us": 1e6 * frontend_s / tokens,
        "frontend and worker CPU per token, us": 1e6 * (frontend_s + workers_s) / tokens,
        "time between tokens (should match), ms": report["inter_token_ms"]["mean"],
        "frontend CPU per token when busy, us": 1e6 * busy_s / busy_report["output_tokens"],
    }


def measure_requests(commands: SystemCommands, bench_flags: str) -> Figures:
    """Measure the cost per request, with workers that respond at once."""
    with run_system(commands) as system:
        figures = {"launch to first response, s": system.first_response_s}
        measure_cpu(system, f"{bench_flags} -n 50 --max-tokens 1")  # a warm-up
        for name, load in PROMPT_LOADS.items():
            frontend_s, _, report = measure_cpu(system, f"{bench_flags} {load} --max-tokens 1")
            figures[f"frontend CPU per {name}, ms"] = 1000 * frontend_s / report["requests"]
        for name, reconnect in (("new", True), ("kept-alive", False)):
            times = uvloop.run(time_first_tokens_ms(system.url, reconnect=reconnect))
            figures[f"first token on a {name} connection, ms"] = statistics.median(times)
        figures["frontend memory, MiB"] = system.frontends[0].memory_info().rss / MIB
    return figures


def list_runs(args: argparse.Namespace, scratch_dir: Path) -> list[Run]:
    model, adapted = model_dir(), copy_model_for_fastokens(scratch_dir / "model")
    dyn = partial(build_dyn_commands, model, WORKERS)
    dynamo = partial(build_dynamo_commands, args.python)
    instant, realistic = "--speedup-ratio 1000", "--speedup-ratio 0.5"
    runs = [
        ("dyn", measure_streaming, dyn("--step-ms 14")),
        ("Dynamo", measure_streaming, dynamo(model, WORKERS, "", realistic)),
        ("dyn", measure_requests, dyn("--step-ms 0")),
        ("Dynamo", measure_requests, dynamo(model, WORKERS, "", instant)),
        (
            "Dynamo with fastokens",
            measure_requests,
            dynamo(adapted, WORKERS, "--tokenizer fastokens", instant),
        ),
    ]
    if args.vllm_python:
        vllm_rs = partial(build_vllm_rs_commands, args.vllm_python, adapted, WORKERS)
        runs.append(("vllm-rs", measure_streaming, vllm_rs(15)))
        runs.append(("vllm-rs", measure_requests, vllm_rs(0)))
    flags = f"--text {write_prose(scratch_dir)}"
    return [(name, partial(measure, commands, flags)) for name, measure, commands in runs]


def main(argv: list[str]) -> None:
    parser = build_parser("dynamo", __doc__)
    parser.add_argument("python", help="a Python interpreter that has ai-dynamo")
    parser.add_argument("--vllm-python", help="also compare with vllm-rs, from this interpreter")
    add_rounds_argument(parser)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch_dir:
        compare(list_runs(args, Path(scratch_dir)), args.rounds)
