"""Compare dyn's CPU time, latency and memory with NVIDIA Dynamo's.

Each system has two simulated workers, and the systems alternate within each round. A ratio is dyn's
figure divided by Dynamo's, so below 1 is better for dyn.

Dynamo's workers listen on every interface, so run this in a network namespace.
"""

import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import uvloop

from benchmarks.support.console import MIB, ROUNDS, build_parser
from benchmarks.support.loads import estimate_words, measure_cpu, write_prose
from benchmarks.support.servers import (
    SystemCommands,
    build_dyn_commands,
    build_dynamo_commands,
    run_system,
)
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.processing.tokenizer.fast import adapt_for_fastokens
from tests.support.models import copy_model, model_dir
from tests.support.server import HELLO

WORKERS = 2
STREAMING_LOAD = "-c 64 -n 128 --prompt-tokens 22 --max-tokens 256"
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
Figures = dict[str, float]
"""One system's measurements in one round, by a label that ends with the unit."""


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
    tokens = report["output_tokens"]
    return {
        "frontend CPU per token, us": 1e6 * frontend_s / tokens,
        "frontend and worker CPU per token, us": 1e6 * (frontend_s + workers_s) / tokens,
        "time between tokens (should match), ms": report["inter_token_ms"]["mean"],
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


def print_comparison(rounds: list[dict[str, Figures]]) -> None:
    """Print each figure's median for every system, and the median and range of its ratio."""
    for label in rounds[0]["dyn"]:
        ours = [systems["dyn"][label] for systems in rounds]
        line = f"{label:46} dyn {statistics.median(ours):7.2f}"
        for peer, figures in rounds[0].items():
            if peer == "dyn" or label not in figures:
                continue
            theirs = [systems[peer][label] for systems in rounds]
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            line += f" | {peer} {statistics.median(theirs):7.2f}"
            line += f" {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)


def compare_with_dynamo(python: str, rounds: int, scratch_dir: Path) -> None:
    model, prose = model_dir(), write_prose(scratch_dir)
    # Dynamo's fastokens needs the same changes to tokenizer.json that dyn makes for its own.
    adapted_model = copy_model(scratch_dir / "model")
    tokenizer = adapted_model / "tokenizer.json"
    tokenizer.write_text(adapt_for_fastokens(tokenizer.read_bytes()))
    instant, realistic = "--speedup-ratio 1000", "--speedup-ratio 0.5"
    runs = [
        ("dyn", measure_streaming, build_dyn_commands(model, WORKERS, "--step-ms 14")),
        ("Dynamo", measure_streaming, build_dynamo_commands(python, model, WORKERS, "", realistic)),
        ("dyn", measure_requests, build_dyn_commands(model, WORKERS, "--step-ms 0")),
        ("Dynamo", measure_requests, build_dynamo_commands(python, model, WORKERS, "", instant)),
        (
            "Dynamo with fastokens",
            measure_requests,
            build_dynamo_commands(python, adapted_model, WORKERS, "--tokenizer fastokens", instant),
        ),
    ]
    results = []
    for number in range(rounds):
        figures: dict[str, Figures] = {name: {} for name, _, _ in runs}
        for name, measure, commands in reversed(runs) if number % 2 else runs:
            figures[name] |= measure(commands, f"--text {prose}")
        results.append(figures)
    print_comparison(results)


def main(argv: list[str]) -> None:
    parser = build_parser("dynamo", __doc__)
    parser.add_argument("python", help="a Python interpreter that has ai-dynamo")
    parser.add_argument(
        "--rounds", type=int, default=ROUNDS, help="runs behind each median (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch_dir:
        compare_with_dynamo(args.python, args.rounds, Path(scratch_dir))
