"""Keeps one place in the tree filled, until filling it looks hopeless."""

import asyncio
import time
from typing import Protocol

from dyn_cli.config.limits import FaultToleranceSettings
from dyn_cli.core.errors import DynError
from dyn_cli.core.tasks import wait_first
from dyn_cli.launcher.console.plain import Console
from dyn_cli.process.child import ChildProcess

PARKED = "It stays down"
_MAX_BACKOFF_S = 30


class Replica(Protocol):
    @property
    def child(self) -> ChildProcess:
        """The latest."""

    async def start(self) -> None:
        """Returns once a new child serves. If it raises, that child is gone."""

    def note_death(self, *, parked: bool) -> None: ...


async def supervise(
    role: Replica, fault_tolerance: FaultToleranceSettings, console: Console
) -> str:
    """Starts from a child that serves. Returns why the last one ended, once it gives up.

    A child is gone only with all of its descendants, so a new one finds its GPUs free.
    """
    crashes = 0
    while True:
        serving_since = time.monotonic()
        await wait_first(
            role.child.gone(), role.child.kill_when_frozen(fault_tolerance.stall_timeout_s)
        )
        if time.monotonic() - serving_since >= fault_tolerance.crash_window_s:
            crashes = 0
        crashes += role.child.status != 0
        cause = role.child.cause()
        while True:
            parked = crashes > fault_tolerance.max_restarts or not fault_tolerance.max_restarts
            role.note_death(parked=parked)
            if parked:
                cause += f" {PARKED}, since --dyn-max-restarts is {fault_tolerance.max_restarts}."
                console.say(cause)
                return cause
            delay_s = backoff_s(crashes)
            console.say(f"{cause} Restarting it{f' in {delay_s} s' if delay_s else ''}.")
            await asyncio.sleep(delay_s)
            try:
                await role.start()
                break
            except DynError:
                crashes, cause = crashes + 1, role.child.cause(while_starting=True)


def backoff_s(crashes: int) -> int:
    return min(1 << (crashes - 2), _MAX_BACKOFF_S) if crashes > 1 else 0
