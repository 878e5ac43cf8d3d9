"""Measure one frontend's CPU time and memory, with 16 `sim` ranks and with 256."""

import time

from benchmarks.support.console import MIB, build_parser
from benchmarks.support.loads import measure_cpu
from benchmarks.support.servers import build_dyn_commands, read_cpu_s, run_system
from tests.support.models import model_dir

WORKER_COUNTS = (2, 32)
RANKS_PER_WORKER = 8
IDLE_S = 5
LOAD = "-c 16 -n 4400 --prompt-tokens 4000 --max-tokens 1"
"""Enough unique prompts to fill the larger cluster's caches, which hold a million blocks."""


def measure_frontend(workers: int) -> None:
    flags = f"--step-ms 0 --num-blocks 4096 -dp {RANKS_PER_WORKER} --dyn-stall-timeout 60"
    with run_system(build_dyn_commands(model_dir(), workers, flags)) as system:
        (frontend,) = system.frontends
        cpu_before = read_cpu_s([frontend])
        time.sleep(IDLE_S)
        idle_share = (read_cpu_s([frontend]) - cpu_before) / IDLE_S
        empty_mib = frontend.memory_info().rss / MIB
        cost = measure_cpu(system, LOAD)
        full_mib = frontend.memory_info().rss / MIB
    print(
        f"{workers * RANKS_PER_WORKER} ranks: the frontend uses {idle_share:.1%} of a core when "
        f"idle, {1000 * cost.frontend_cpu_s / cost.report['requests']:.2f} ms of CPU per 4k-token "
        f"request, {empty_mib:.0f} MiB with empty caches and {full_mib:.0f} MiB with full ones"
    )


def main(argv: list[str]) -> None:
    build_parser("cluster", __doc__).parse_args(argv)
    for workers in WORKER_COUNTS:
        measure_frontend(workers)
