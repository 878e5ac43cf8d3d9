"""Compare the frontends' CPU time for a coding agent's requests: dyn, Dynamo and vllm-rs.

The requests are those of `dyn bench --workload agent`, with Python source as their text and Qwen3's
chat template. Each system has two simulated workers that respond at once, with one token. A ratio
is dyn's figure divided by the peer's, so below 1 is better for dyn.

The peers listen on every interface, so run this in a network namespace. The template comes
from the public test data in DYN_TEST_DATA.
"""

import argparse
import asyncio
import os
import select
import statistics
import tempfile
import time
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import msgspec

from benchmarks.support.comparison import Figures, Run, compare, copy_model_for_fastokens
from benchmarks.support.console import MIB, add_rounds_argument, build_parser
from benchmarks.support.loads import measure_cpu
from benchmarks.support.servers import (
    SystemCommands,
    build_dyn_commands,
    build_dynamo_commands,
    build_vllm_rs_commands,
    run_system,
)
from dyn_cli.commands.bench.workloads import select_workload
from tests.support.data import template
from tests.support.models import copy_model

WORKERS = 2
TURNS = 41
# With --text, lengths count words. These make 31,000 tokens at first, and 60,000 in the end.
WORDS = {"prefix_tokens": 1000, "prompt_tokens": 10_000, "turn_tokens": 310}
FIRST_REQUESTS, CONVERSATIONS = 20, 3
SIM_FLAGS = "--step-ms 0 --prefill-tokens-per-s 1e9 --context-tokens-per-s 1e12 --num-blocks 65536"


def write_source(directory: Path) -> Path:
    """Write the source of Python's asyncio and email packages to a file, and return its path."""
    library, path = Path(asyncio.__file__).parents[1], directory / "source.txt"
    files = sorted([*library.glob("asyncio/*.py"), *library.glob("email/*.py")])
    path.write_bytes(b"".join(file.read_bytes() for file in files))
    return path


def measure_requests(commands: SystemCommands, source: Path) -> Figures:
    lengths = " ".join(f"--{name.replace('_', '-')} {n}" for name, n in WORDS.items())
    load = f"--workload agent -c 1 --max-tokens 1 --text {source} {lengths}"
    with run_system(commands) as system:
        measure_cpu(system, f"{load} -n 12 --turns 3")  # a warm-up
        first_s, _, firsts = measure_cpu(system, f"{load} -n {FIRST_REQUESTS} --turns 1")
        all_s, _, turns = measure_cpu(system, f"{load} -n {CONVERSATIONS * TURNS} --turns {TURNS}")
        memory = system.frontends[0].memory_info().rss
    first_s /= FIRST_REQUESTS
    return {
        "frontend CPU per first request, ms": 1000 * first_s,
        "frontend CPU per later turn, ms": 1000 * (all_s / CONVERSATIONS - first_s) / (TURNS - 1),
        "frontend memory, MiB": memory / MIB,
        "first prompt (should match), tokens": firsts["prompt_tokens"] / firsts["requests"],
        "mean prompt (should match), tokens": turns["prompt_tokens"] / turns["requests"],
    }


def measure_pauses(commands: SystemCommands, source: Path) -> Figures:
    """Measure how long each turn keeps dyn's frontend from answering another client."""
    workload = select_workload("agent", requests=CONVERSATIONS * TURNS, turns=TURNS, **WORDS)
    pauses_ms = []
    with run_system(commands) as system:
        for worker in system.workers:  # so that their work on the prompt takes nobody's core
            os.sched_setscheduler(worker.pid, os.SCHED_IDLE, os.sched_param(0))
        agent, other = (HTTPConnection(system.url.removeprefix("http://")) for _ in range(2))
        for conversation in workload.generate(source.read_text().split(), seed=0):
            messages = list(conversation.first_messages)
            body = {"messages": messages, "tools": conversation.tools, "max_tokens": 1}
            _time_longest_pause_ms(agent, other, body)
            for follow_up in conversation.follow_ups:
                messages += follow_up.build_messages("")
                pauses_ms.append(_time_longest_pause_ms(agent, other, body))
    return {
        "longest pause in a turn, median, ms": statistics.median(pauses_ms),
        "longest pause in a turn, p90, ms": statistics.quantiles(pauses_ms, n=10)[-1],
    }


def _time_longest_pause_ms(agent: HTTPConnection, other: HTTPConnection, body: object) -> float:
    """Send the agent's request, and ask for /live again and again until its response comes."""
    agent.request("POST", "/v1/chat/completions", msgspec.json.encode(body))
    longest_s = 0.0
    while not select.select([agent.sock], [], [], 1e-4)[0]:
        start = time.perf_counter()
        other.request("GET", "/live")
        select.select([other.sock], [], [])
        longest_s = max(longest_s, time.perf_counter() - start)
        other.getresponse().read()
    response = agent.getresponse()
    assert response.status == 200, response.read()
    response.read()
    return 1000 * longest_s


def list_runs(args: argparse.Namespace, scratch_dir: Path) -> list[Run]:
    changes = {
        "config": {"max_position_embeddings": 2**17},
        "tokenizer_config": {"chat_template": template("qwen3"), "model_max_length": 2**17},
    }
    model = copy_model(scratch_dir / "model", **changes)
    adapted = copy_model_for_fastokens(scratch_dir / "adapted", **changes)
    systems = {"dyn": build_dyn_commands(model, WORKERS, SIM_FLAGS)}
    if args.dynamo_python:
        mocker_flags = "--speedup-ratio 1000 --num-gpu-blocks-override 65536"
        systems["Dynamo with fastokens"] = build_dynamo_commands(
            args.dynamo_python, adapted, WORKERS, "--tokenizer fastokens", mocker_flags
        )
    if args.vllm_python:
        systems["vllm-rs"] = build_vllm_rs_commands(args.vllm_python, adapted, WORKERS, step_ms=0)
    source = write_source(scratch_dir)
    runs = [(name, partial(measure_requests, start, source)) for name, start in systems.items()]
    return [*runs, ("dyn", partial(measure_pauses, systems["dyn"], source))]


def main(argv: list[str]) -> None:
    parser = build_parser("agents", __doc__)
    parser.add_argument("--dynamo-python", help="a Python interpreter that has ai-dynamo")
    parser.add_argument("--vllm-python", help="a Python interpreter whose vLLM has vllm-rs")
    add_rounds_argument(parser)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch_dir:
        compare(list_runs(args, Path(scratch_dir)), args.rounds)
