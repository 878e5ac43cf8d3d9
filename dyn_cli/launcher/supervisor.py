"""Restarting a worker or a frontend after it crashes or freezes."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from dyn_cli.config.limits import FaultToleranceSettings
from dyn_cli.core.errors import DynError
from dyn_cli.core.tasks import wait_first
from dyn_cli.launcher.console.plain import Console
from dyn_cli.process.child import ChildExited, ChildProcess

PARKED = "It is now parked"
"""Part of the message about a parked replica. `dyn verify` searches the log for it."""

EXIT_TIMEOUT_S = 10
"""How long a process may take to exit once it has no open request."""

_MAX_BACKOFF_S = 30


class Replica(Protocol):
    """A worker or frontend, which keeps its name while its process is replaced."""

    @property
    def name(self) -> str: ...

    @property
    def child(self) -> ChildProcess:
        """The most recently started process."""

    async def start(self) -> None:
        """Start a new process and wait until it serves. If this raises, that process is gone."""


async def supervise(
    replica: Replica,
    fault_tolerance: FaultToleranceSettings,
    console: Console,
    on_exit: Callable[[str | None], None],
) -> None:
    """Restart a crashed process with exponential backoff. The replica must be serving at first.

    After `--dyn-max-restarts` crashes in a row, the replica is parked: requests no longer wait for
    it, and it is tried only every `--dyn-parked-retry` seconds. After each exit, `on_exit` gets the
    cause if the replica is parked, and None if it is not.

    A process counts as gone only once all of its descendants are, so its successor finds the GPUs
    free.
    """
    max_restarts, crashes = fault_tolerance.max_restarts, 0
    retry_s = fault_tolerance.parked_retry_s if max_restarts else 0
    while True:
        child, serving_since = replica.child, time.monotonic()
        await wait_first(child.wait(), child.kill_when_frozen(fault_tolerance.stall_timeout_s))
        if time.monotonic() - serving_since >= fault_tolerance.crash_window_s:
            crashes = 0
        if child.status != 0:
            crashes += 1
        cause: str | None = child.describe_exit()
        while cause:
            if max_restarts and crashes <= max_restarts:
                on_exit(None)
                delay_s: float = compute_backoff_s(crashes)
                console.warning(f"{cause} Restarting it{f' in {delay_s} s' if delay_s else ''}.")
            else:
                cause += f" {PARKED}, because --dyn-max-restarts is {max_restarts}."
                on_exit(cause + replica.child.format_last_lines())
                console.error(f"{cause} Trying again in {retry_s:g} s." if retry_s else cause)
                if not retry_s:
                    return
                delay_s = retry_s
            await asyncio.sleep(delay_s)
            cause = await _try_to_start(replica)
            crashes += bool(cause)


async def _try_to_start(replica: Replica) -> str | None:
    """Start the replica, and return the cause if that fails."""
    try:
        await replica.start()
    except ChildExited as error:
        return error.cause
    except (DynError, OSError) as error:
        return f"{replica.name} failed while starting: {str(error).rstrip('.')}."
    return None


def compute_backoff_s(crashes: int) -> int:
    """Return the delay before a restart: none after the first crash, then 1, 3, 9... seconds."""
    return min(int(3 ** (crashes - 2)), _MAX_BACKOFF_S) if crashes > 1 else 0
