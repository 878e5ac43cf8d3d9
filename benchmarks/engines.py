"""Compare dyn's throughput, or its launch time, with that of an engine's own server.

For vllm or sglang, set DYN_TEST_VLLM_PYTHON or DYN_TEST_SGLANG_PYTHON. Engines listen on every
interface, so run this in a network namespace.
"""

import contextlib
import signal
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.comparison import Figures, compare
from benchmarks.support.console import add_rounds_argument, build_parser, print_median
from benchmarks.support.loads import run_bench
from benchmarks.support.servers import EnvironmentChanges, RunningSystem, run_system
from tests.support.engines import SGLANG, VLLM
from tests.support.models import model_dir
from tests.support.server import DYN

LOAD = "--prompt-tokens 100 --max-tokens 48 --warmup 0"
UNBATCHED_SERVER = "transformers serve"
"""This server runs one request at a time, so it is compared only with one stream."""


class ServerCommand(NamedTuple):
    """A server's command line without its address, and its environment."""

    argv: tuple[object, ...]
    env: EnvironmentChanges

    def bind(self, port: int) -> list[list[str]]:
        return [[*map(str, self.argv), "--host", "127.0.0.1", "--port", str(port)]]


def list_servers(backend: str, model: str, transformers_python: str) -> dict[str, ServerCommand]:
    """Return dyn and the servers to compare it with, by name. dyn is first."""
    if backend == "transformers":
        executable = Path(transformers_python).with_name("transformers")
        serve = (executable, "serve", model, "--dtype", "float32")
        return {
            "dyn": ServerCommand((DYN, "serve", model, "--backend", backend), {}),
            "transformers serve with batching": ServerCommand(
                (*serve, "--continuous-batching"), {"OMP_WAIT_POLICY": "ACTIVE"}
            ),
            UNBATCHED_SERVER: ServerCommand(serve, {}),
        }
    if backend == "vllm":
        engine, name, flags = VLLM, "vllm serve", (*VLLM.flags, "--max-model-len", 1024)
        serve = (Path(engine.python).with_name("vllm"), "serve", model)
    else:
        engine, name, flags = SGLANG, "sglang.launch_server", SGLANG.flags
        serve = (engine.python, "-m", "sglang.launch_server", "--model-path", model)
    return {
        "dyn": ServerCommand((DYN, "serve", model, *engine.chosen, *flags), engine.env),
        name: ServerCommand((*serve, *flags), engine.env),
    }


def measure_throughput(system: RunningSystem, flags: str) -> float:
    """Resume a stopped server for one run of `dyn bench`, and return its output tokens/s."""
    system.send_signal(signal.SIGCONT)
    report = run_bench(system.url, flags)
    system.send_signal(signal.SIGSTOP)
    assert not report["failed"], report
    return report["output_tokens_per_s"]


def compare_throughput(
    systems: dict[str, RunningSystem], streams: int, flags: str, num_rounds: int
) -> None:
    names = [name for name in systems if streams == 1 or name != UNBATCHED_SERVER]
    rounds = []
    for number in range(1 + num_rounds):
        load = f"{flags} -c {streams} -n {streams} --seed {10 * streams + number}"
        order = reversed(names) if number % 2 else names
        rounds.append({name: measure_throughput(systems[name], load) for name in order})
    del rounds[0]  # a warm-up
    for name in names[1:]:
        theirs = statistics.median(rates[name] for rates in rounds)
        ratios = [rates["dyn"] / rates[name] for rates in rounds]
        print_median(f"{streams} streams: dyn / {name} ({theirs:.1f} tokens/s)", ratios, "times")


def time_launch(command: ServerCommand, model: str) -> Figures:
    with run_system(command.bind, command.env, model) as system:
        return {"launch to first response, s": system.first_response_s}


def main(argv: list[str]) -> None:
    parser = build_parser("engines", __doc__)
    parser.add_argument("backend", choices=("vllm", "sglang", "transformers"))
    parser.add_argument(
        "transformers_python",
        nargs="?",
        default=sys.executable,
        help="a Python interpreter that has transformers[serving] (default: this one)",
    )
    parser.add_argument(
        "--launch", action="store_true", help="compare the time from launch to the first response"
    )
    add_rounds_argument(parser)
    args = parser.parse_args(argv)
    model, is_transformers = str(model_dir(weights=True)), args.backend == "transformers"
    servers = list_servers(args.backend, model, args.transformers_python)
    if args.launch:
        runs = [(name, partial(time_launch, command, model)) for name, command in servers.items()]
        compare(runs, args.rounds)
        return
    # transformers' server has no ignore_eos, so there each rate counts what was really generated.
    extra = '{"temperature":0,"ignore_eos":null}' if is_transformers else '{"temperature":0}'
    with contextlib.ExitStack() as stack:
        systems = {}
        for name, command in servers.items():
            systems[name] = stack.enter_context(run_system(command.bind, command.env, model))
            systems[name].send_signal(signal.SIGSTOP)  # some servers spin while they are idle
        for streams in (8, 1) if is_transformers else (8,):
            compare_throughput(
                systems, streams, f"{LOAD} --model {model} --extra {extra}", args.rounds
            )
