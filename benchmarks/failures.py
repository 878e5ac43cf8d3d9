"""Measure how dyn copes with failures and extreme loads, on two `sim` workers.

pause   the longest pause in 64 streams when a worker is killed
crowd   failures, latency and memory with 2,000 streams at once
memory  each process's memory over 100,000 requests
reload  the frontend's memory over 50 reloads
"""

import asyncio
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import msgspec
import psutil
import uvloop

from benchmarks.support.console import (
    MIB,
    ROUNDS,
    add_measurements_argument,
    build_parser,
    print_median,
)
from benchmarks.support.loads import run_bench
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.process.tuning import raise_open_file_limit
from tests.support.models import model_dir
from tests.support.server import HELLO, Server, wait_until

OUTPUT_TOKENS = 200


def start_server(*flags: object) -> Server:
    return Server(model_dir(), "--backend", "sim", "--dyn-workers", 2, *flags)


def find_frontend(server: Server) -> psutil.Process:
    return psutil.Process(server.http.get("/dyn/status").json()["frontends"][0]["pid"])


def read_peak_rss(process: psutil.Process) -> int:
    """Return the most memory that the process has ever had resident, in bytes."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


async def measure_longest_pause_ms(
    server: Server, streams: int, disturb: Callable[[], object]
) -> float:
    """Call `disturb` once while streams run. Return the longest gap between two tokens of any."""
    body = msgspec.json.encode(
        {"messages": HELLO, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "stream": True}
    )

    def disturb_once_all_run() -> None:
        wait_until(lambda: server.total("engine_running") == streams)
        disturb()

    with closing(StreamingClient(ServerAddress(server.url), 60)) as http:
        requests = (http.post("/v1/chat/completions", body) for _ in range(streams))
        _, *responses = await asyncio.gather(asyncio.to_thread(disturb_once_all_run), *requests)
    assert [response.output_tokens for response in responses] == [OUTPUT_TOKENS] * streams
    return 1000 * max(b - a for response in responses for a, b in pairwise(response.token_times))


def measure_pause() -> None:
    with start_server("--dyn-crash-window", 0) as server:
        server.ready()
        for name, disturb in (
            ("no fault", lambda: None),
            ("kill -9 of a worker", server.signal_busy_worker),
        ):
            pauses = []
            for _ in range(2 * ROUNDS):
                server.wait_until_all_ready()
                pauses.append(uvloop.run(measure_longest_pause_ms(server, 64, disturb)))
            print_median(f"longest pause in 64 streams, with {name}", pauses, "ms")


def measure_crowd() -> None:
    with start_server("--step-ms", 200) as server:
        load = "-c 2000 -n 2000 --prompt-tokens 32 --max-tokens 100"
        report = run_bench(server.ready().url, load)
        print(f"2,000 streams at once: {report['failed']} failed")
        print(f"  time between tokens, in ms: {report['inter_token_ms']}")
        print_median("  frontend memory", [find_frontend(server).memory_info().rss / MIB], "MiB")


def measure_memory() -> None:
    with start_server("--step-ms", 0, "--num-blocks", 2048) as server:
        processes = {"frontend": find_frontend(server.ready())}
        processes |= {worker["id"]: psutil.Process(worker["pid"]) for worker in server.workers()}
        sizes_mib: dict[str, list[int]] = {name: [] for name in processes}
        for _ in range(10):
            report = run_bench(server.url, "-c 32 -n 10000 --prompt-tokens 64 --max-tokens 8")
            assert not report["failed"], report
            for name, process in processes.items():
                sizes_mib[name].append(round(process.memory_info().rss / MIB))
    for name, series in sizes_mib.items():
        print(f"{name} memory after each 10,000 requests, in MiB: {series}")


def measure_reloads() -> None:
    with start_server() as server:
        frontend, sizes_mib = find_frontend(server.ready()), []
        for _ in range(50):
            assert server.command("reload").returncode == 0
            assert server.chat().is_success
            sizes_mib.append(round(frontend.memory_info().rss / MIB))
    print(f"frontend memory after every fifth reload, in MiB: {sizes_mib[4::5]}")


MEASUREMENTS = {
    "pause": measure_pause,
    "crowd": measure_crowd,
    "memory": measure_memory,
    "reload": measure_reloads,
}


def main(argv: list[str]) -> None:
    parser = build_parser("failures", __doc__)
    add_measurements_argument(parser, MEASUREMENTS)
    names = parser.parse_args(argv).measurements
    raise_open_file_limit()
    for name in names:
        MEASUREMENTS[name]()
