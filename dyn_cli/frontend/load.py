"""Notices when a frontend's event loop is close to using a whole core."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

_CHECK_INTERVAL_S = 0.25
_BUSY_SHARE = 0.8
_CALM_SHARE = 0.35  # less than half, since merging outputs about halves the load
_SCHEDULER_STATS = Path("/proc/thread-self/schedstat")
_HAS_SCHEDULER_STATS = _SCHEDULER_STATS.exists()


async def watch_load(report: Callable[[bool], None]) -> NoReturn:
    """Tell `report` a few times each second whether this thread is busy."""
    is_busy, share = False, 0.0
    while True:
        start, demand_before_s = time.monotonic(), _read_runnable_s()
        await asyncio.sleep(_CHECK_INTERVAL_S)
        previous, share = share, (_read_runnable_s() - demand_before_s) / (time.monotonic() - start)
        # Two checks must agree, so that one large request changes nothing.
        if all(s < _CALM_SHARE if is_busy else s > _BUSY_SHARE for s in (previous, share)):
            is_busy = not is_busy
        report(is_busy)


def _read_runnable_s() -> float:
    """Return the time that this thread has spent on a core, or waiting for one."""
    if not _HAS_SCHEDULER_STATS:
        return time.thread_time()
    running_ns, waiting_ns, _ = _SCHEDULER_STATS.read_bytes().split()
    return (int(running_ns) + int(waiting_ns)) / 1e9
