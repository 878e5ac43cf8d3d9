"""Restarting a worker or a frontend after it crashes or freezes."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from dyn_cli.config.limits import FaultToleranceSettings
from dyn_cli.core.errors import DynError
from dyn_cli.core.tasks import wait_first
from dyn_cli.launcher.console.plain import Console
from dyn_cli.process.child import ChildProcess

PARKED = "It will not be restarted"
"""Part of the message about a parked replica. `dyn verify` searches the log for it."""

EXIT_TIMEOUT_S = 10
"""How long a process may take to exit once it has no open request."""

_MAX_BACKOFF_S = 30


class Replica(Protocol):
    """A worker or frontend, which keeps its name while its process is replaced."""

    @property
    def child(self) -> ChildProcess:
        """The most recently started process."""

    async def start(self) -> None:
        """Start a new process and wait until it serves. If this raises, that process is gone."""


async def supervise(
    replica: Replica,
    fault_tolerance: FaultToleranceSettings,
    console: Console,
    on_exit: Callable[[bool], None] = lambda _: None,
) -> str:
    """Restart a crashed process with exponential backoff, up to `--dyn-max-restarts` times.

    The replica must be serving when this is called. After each exit, `on_exit` learns whether the
    replica is now parked, which means that it will not be restarted. In that case, this returns
    the cause of the last exit.

    A process counts as gone only once all of its descendants are, so its successor finds the GPUs
    free.
    """
    max_restarts, crashes = fault_tolerance.max_restarts, 0
    while True:
        child, serving_since = replica.child, time.monotonic()
        await wait_first(child.wait(), child.kill_when_frozen(fault_tolerance.stall_timeout_s))
        if time.monotonic() - serving_since >= fault_tolerance.crash_window_s:
            crashes = 0
        if child.status != 0:
            crashes += 1
        cause = child.describe_exit()
        while True:
            is_parked = crashes > max_restarts or max_restarts == 0
            on_exit(is_parked)
            if is_parked:
                cause += f" {PARKED}, because --dyn-max-restarts is {max_restarts}."
                console.error(cause)
                return cause
            delay_s = compute_backoff_s(crashes)
            console.warning(f"{cause} Restarting it{f' in {delay_s} s' if delay_s else ''}.")
            await asyncio.sleep(delay_s)
            try:
                await replica.start()
                break
            except DynError:
                crashes += 1
                cause = replica.child.describe_exit(while_starting=True)


def compute_backoff_s(crashes: int) -> int:
    """Return the delay before a restart: none after the first crash, then 1, 2, 4... seconds."""
    return min(1 << (crashes - 2), _MAX_BACKOFF_S) if crashes > 1 else 0
