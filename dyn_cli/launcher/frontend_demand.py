"""Decides when a server without `--dyn-frontends` needs one more frontend."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dyn_cli.core.tasks import run_in_thread
from dyn_cli.process.limits import CGROUP, read_cpu_quota
from dyn_cli.process.stats import read_process_stats

_CHECK_INTERVAL_S = 1
_CHECKS_IN_A_ROW = 3
_BUSY_SHARE = 0.6  # below the share at which a frontend has its workers merge outputs
_MIN_IDLE_CORES = 0.5


class CpuSample(NamedTuple):
    """Counters of CPU seconds at one moment. Only their differences have a meaning."""

    taken_at: float
    frontends_s: Mapping[int | None, float]
    """The time that each frontend has used, by its pid."""
    idle_s: float
    """The idle time of the cores that this server may use."""
    unused_quota_s: float | None = None
    """The time that the container's CPU limit has allowed beyond its use, if it has a limit."""


def needs_another_frontend(before: CpuSample, after: CpuSample) -> bool:
    """Return whether the frontends were busy between two samples, while a core was free."""
    if not after.frontends_s or before.frontends_s.keys() != after.frontends_s.keys():
        return False
    elapsed_s = after.taken_at - before.taken_at
    used_s = sum(after.frontends_s.values()) - sum(before.frontends_s.values())
    spare_s = after.idle_s - before.idle_s
    if after.unused_quota_s is not None and before.unused_quota_s is not None:
        spare_s = min(spare_s, after.unused_quota_s - before.unused_quota_s)
    is_busy = used_s / len(after.frontends_s) >= _BUSY_SHARE * elapsed_s
    return is_busy and spare_s >= _MIN_IDLE_CORES * elapsed_s


async def wait_for_demand(list_pids: Callable[[], list[int | None]], cores: Sequence[int]) -> None:
    """Return once another frontend has been needed for a few seconds in a row."""
    num_checks, before = 0, None
    while num_checks < _CHECKS_IN_A_ROW:
        await asyncio.sleep(_CHECK_INTERVAL_S)
        try:
            after = await run_in_thread(take_sample, list_pids(), cores)
        except OSError:  # such as too many open files, which must not end the server
            continue
        num_checks = num_checks + 1 if before and needs_another_frontend(before, after) else 0
        before = after


def take_sample(pids: Sequence[int | None], cores: Sequence[int]) -> CpuSample:
    import psutil  # slow to import, and not needed for a launch

    now, times = time.monotonic(), psutil.cpu_times(percpu=True)
    idle_s = sum(each.idle for core, each in enumerate(times) if core in cores)
    frontends_s = {pid: read_process_stats(pid).cpu_s for pid in pids}
    return CpuSample(now, frontends_s, idle_s, _read_unused_quota_s(now))


def _read_unused_quota_s(now: float) -> float | None:
    """Read `CpuSample.unused_quota_s`. A container sees idle cores that it may not use."""
    quota = read_cpu_quota()
    if quota is None:
        return None
    try:
        usage_us = int((CGROUP / "cpu.stat").read_text().split()[1])
    except OSError:
        return None
    return now * quota - usage_us / 1e6
