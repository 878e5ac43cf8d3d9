"""The contract between the launcher and the place where its workers run."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.allocator import Placement
from dyn_cli.launcher.devices.gpu_request import GpuRequest
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import DesiredReplicas, PoolPlan, PreparedPool
from dyn_cli.process.child import ChildProcess
from dyn_cli.worker.jobs import WorkerJob


@dataclass(frozen=True, slots=True, eq=False)
class WorkerSlot:
    """The resources that are reserved for one worker, which it keeps across restarts."""

    pool: PreparedPool
    placement: Placement
    host_tier_parts: int
    """The worker gets one of this many equal parts of the KV cache's host tier."""
    leader_address: str = ""


class Executor(Protocol):
    """A place to run workers: this machine, or a Ray cluster.

    The methods are listed in the order in which a launch calls them. Checks raise `ConfigError`.
    """

    @property
    def is_local(self) -> bool:
        """Whether workers use this machine's GPUs, memory and installed engines."""

    @property
    def takes_commands(self) -> bool:
        """Whether a running worker can be told to sleep, or to change its weights or adapters."""

    async def check_host(self) -> None:
        """Check the server-wide settings against the workers' host, where that is known."""

    def find_interpreter(self, pool: PoolPlan) -> Interpreter:
        """Return the interpreter for the pool's processes on this machine. This may block."""

    async def start_early(self, pools: Sequence[PoolPlan], pythons: Sequence[Interpreter]) -> None:
        """Begin to start the server's first workers, if that can be done before the probe."""

    async def probe(self, pool: PoolPlan, python: Interpreter) -> tuple[Probe, GpuRequest]:
        """Run the engine's argument parser. Also return the local GPUs that each worker needs."""

    def check_capacity(self, desired: DesiredReplicas) -> None:
        """Check that all the desired workers could run at once, where that is known in advance."""

    async def fetch_weights(self, pool: PreparedPool) -> None:
        """Download the weights that must be on this machine before the pool's workers start."""

    def find_blocker(
        self, pool: PreparedPool, desired: DesiredReplicas, surplus: Sequence[WorkerSlot]
    ) -> WorkerSlot | None:
        """Return the slot to release before `pool` can have one more worker, or None if it fits.

        `surplus` is not empty, and lists the candidates in order of preference.
        """

    def has_room(self, pool: PreparedPool, current: DesiredReplicas) -> bool:
        """Return whether `pool` can have one more worker beside those that have slots."""

    def is_in_the_way(self, slot: WorkerSlot, pool: PreparedPool, current: DesiredReplicas) -> bool:
        """Return whether `slot` has a GPU that the next worker of `pool` could use."""

    async def keep_spares(self, pools: Sequence[PreparedPool], current: DesiredReplicas) -> None:
        """Keep a process that has already imported the engine of each of these pools."""

    def list_oversized(self, desired: DesiredReplicas) -> list[WorkerSlot]:
        """Return the slots whose part of the host tier leaves too little for `desired`."""

    def list_undersized(self, desired: DesiredReplicas) -> list[WorkerSlot]:
        """Return the slots that have fewer CPU cores than a new worker would get."""

    def reserve(
        self, pool: PreparedPool, desired: DesiredReplicas, replaces: WorkerSlot | None
    ) -> WorkerSlot:
        """Reserve resources for a worker. The slot `replaces` is released once that one serves."""

    def start_worker(
        self, slot: WorkerSlot, job: WorkerJob
    ) -> AbstractAsyncContextManager[ChildProcess]:
        """Spawn a worker. The caller waits inside the block until the engine has loaded."""

    def lock_gpus(self, slot: WorkerSlot, name: str) -> AbstractAsyncContextManager[None]:
        """Keep other workers on the slot's GPUs from taking or freeing memory during the block.

        Engines size their KV cache from the free memory, and vLLM fails if that grows meanwhile.
        """

    def release(self, slot: WorkerSlot, *, is_asleep: bool = False) -> None:
        """Free the resources of a worker that is asleep, or has exited and will not restart."""

    def begin_shutdown(self) -> None:
        """Note that the server is stopping, so that no worker will start again."""


def count_host_tier_parts(desired: DesiredReplicas, reserved: Iterable[WorkerSlot]) -> int:
    """Return `host_tier_parts` for a new worker. It never gets more than a worker that stays."""
    staying = (slot.host_tier_parts for slot in reserved if slot.pool in desired)
    return max([count_possible_workers(desired), *staying])


def count_possible_workers(desired: DesiredReplicas) -> int:
    """Return the number of workers if autoscaling takes every pool to the end of its range."""
    limits = ((count, pool.state.limits) for pool, count in desired.items())
    return sum(count if each.is_fixed else max(count, each.high) for count, each in limits)


def check_pools_fit(executor: Executor, minimums: DesiredReplicas) -> None:
    """Check that the minimums fit together, and leave room for one worker of any pool."""
    executor.check_capacity(minimums)
    for pool, count in minimums.items():
        if not count:
            try:
                executor.check_capacity({**minimums, pool: 1})
            except ConfigError as error:
                raise ConfigError(
                    f"The pool {pool.name} could never load beside the other pools' minimum "
                    f"numbers of workers. {error}"
                ) from error
