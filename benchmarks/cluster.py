"""Measure one `dyn frontend` with up to 1,000 `sim` workers, over TCP and with a real etcd."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.support.console import MIB, build_parser
from benchmarks.support.loads import run_bench
from benchmarks.support.servers import read_cpu_s
from tests.support.etcd import run_etcd
from tests.support.server import Server, environment, free_port

IDLE_S = 10
REQUESTS = 4400
LOAD = f"--warmup 0 -c 16 -n {REQUESTS} --prompt-tokens 4000 --max-tokens 1"
"""Enough unique prompts to fill the caches of 1,000 workers, which hold a million blocks."""
SECRET = {"DYN_LINK_SECRET": "sixteen or more characters"}


@contextmanager
def run_cluster(num_workers: int) -> Iterator[Server]:
    """Yield the frontend once it has a link to every worker."""
    endpoint = f"127.0.0.1:{free_port()}"
    flags = ("--dyn-discovery", f"etcd://{endpoint}/benchmark", "--dyn-stall-timeout", "60")
    command = [sys.executable, "-m", "benchmarks.support.many_workers", str(num_workers), *flags]
    with (
        tempfile.TemporaryDirectory() as directory,
        run_etcd(Path(directory, "etcd"), f"http://{endpoint}"),
        Server(*flags, "--dyn-frontends", 1, role="frontend", env=SECRET) as frontend,
        subprocess.Popen(command, env=environment(**SECRET)) as workers,
    ):
        try:
            while frontend.ready().states() != ["ready"] * num_workers:
                assert workers.poll() is None
                time.sleep(1)
            yield frontend
        finally:
            workers.kill()


def measure_frontend(num_workers: int) -> None:
    with run_cluster(num_workers) as server:
        frontend = psutil.Process(server.http.get("/dyn/status").json()["frontends"][0]["pid"])
        time.sleep(3)  # The tokenizer warms up.
        started_cpu_s = read_cpu_s([frontend])
        time.sleep(IDLE_S)
        idle_cpu_s, empty_mib = read_cpu_s([frontend]), frontend.memory_info().rss / MIB
        idle_share = (idle_cpu_s - started_cpu_s) / IDLE_S
        started = time.monotonic()
        assert not run_bench(server.url, LOAD)["failed"]
        load_cpu_s = read_cpu_s([frontend]) - idle_cpu_s - idle_share * (time.monotonic() - started)
        full_mib = frontend.memory_info().rss / MIB
    print(
        f"{num_workers} workers: the frontend uses {idle_share:.1%} of a core when idle, "
        f"{1000 * load_cpu_s / REQUESTS:.2f} ms more for each 4k-token request, {empty_mib:.0f} "
        f"MiB with empty caches and {full_mib:.0f} MiB with full ones",
        flush=True,
    )


def main(argv: list[str]) -> None:
    parser = build_parser("cluster", __doc__)
    parser.add_argument(
        "workers", nargs="*", type=int, default=[10, 100, 1000], help="default: 10 100 1000"
    )
    for num_workers in parser.parse_args(argv).workers:
        measure_frontend(num_workers)
