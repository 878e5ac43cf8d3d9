"""Notices when a frontend's event loop is close to using a whole core."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

_CHECK_INTERVAL_S = 0.25
_BUSY_SHARE = 0.8
_CALM_SHARE = 0.35  # less than half, since merging outputs about halves the load


async def watch_load(report: Callable[[bool], None]) -> NoReturn:
    """Tell `report` a few times each second whether this thread is busy."""
    is_busy, share = False, 0.0
    with ExitStack() as files:
        read_runnable_s = _open_runnable_clock(files)
        while True:
            start, runnable_before_s = time.monotonic(), read_runnable_s()
            await asyncio.sleep(_CHECK_INTERVAL_S)
            runnable_s = read_runnable_s() - runnable_before_s
            previous, share = share, runnable_s / (time.monotonic() - start)
            # Two checks must agree, so that one large request changes nothing.
            if all(s < _CALM_SHARE if is_busy else s > _BUSY_SHARE for s in (previous, share)):
                is_busy = not is_busy
            report(is_busy)


def _open_runnable_clock(files: ExitStack) -> Callable[[], float]:
    """Return a clock of the seconds that this thread spends on a core, or waiting for one.

    The file stays open, because a frontend with many clients may be unable to open another.
    """
    try:
        stats = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:  # only Linux has it
        return time.thread_time
    files.callback(os.close, stats)
    return lambda: sum(map(int, os.pread(stats, 128, 0).split()[:2])) / 1e9
