"""Getting from the running workers to the desired ones without losing a request."""

import asyncio
from collections import Counter
from itertools import count

from dyn_cli.core.errors import DynError, LaunchError
from dyn_cli.core.tasks import wait_all
from dyn_cli.ipc.control import StartupPhase
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.base import WorkerDirectory
from dyn_cli.launcher.executors.base import Executor
from dyn_cli.launcher.planning.pools import DesiredReplicas, PreparedPool
from dyn_cli.launcher.supervisor import supervise
from dyn_cli.launcher.worker_replica import WorkerReplica
from dyn_cli.process.child import ChildExited


class Reconciler:
    """The owner of a server's workers, which starts, supervises and stops them.

    The reconciler does not know where the desired counts come from. A change is a call of
    `reconcile`, then of `roll_back` if that raised, and finally of `deregister_stopped`. The caller
    must run one change at a time.
    """

    def __init__(
        self,
        context: LaunchContext,
        executor: Executor,
        directory: WorkerDirectory,
        name_prefix: str,
    ) -> None:
        self.workers: list[WorkerReplica] = []
        self._context = context
        self._executor = executor
        self._directory = directory
        self._names = (f"{name_prefix}-{number}" for number in count())
        self._supervisors: dict[WorkerReplica, asyncio.Task[None]] = {}
        """A task for each worker that has started successfully."""
        self._stopped: list[WorkerReplica] = []
        """The workers that the current change has stopped, and that are not yet deregistered."""
        self._changed = asyncio.Event()
        self._last_failure = ""

    async def reconcile(self, desired: DesiredReplicas) -> None:
        """Start and stop workers until each pool has its desired number.

        Old workers are replaced one at a time. A new worker starts before the old one stops if the
        executor has room for both. This raises if a worker cannot start.
        """
        missing, surplus = self._find_missing_and_surplus(desired)
        for worker in [old for old in surplus if old.is_parked and old.pool.gpus.groups]:
            surplus.remove(worker)
            await self._stop(worker)  # first, so that its replacement gets the same named GPUs
        while missing and surplus:
            await self._replace_one(missing.pop(0), desired, surplus)
        await wait_all(*(self._start(pool, desired) for pool in missing))
        await wait_all(*map(self._stop, surplus))
        # An engine on the CPU sizes its thread pool at the start, so only a new one can use more.
        undersized = self._executor.list_undersized(desired)
        for worker in [old for old in self.workers if old.slot in undersized]:
            self._context.console.info(f"Replacing {worker.name}, to use the cores that are free.")
            await self._replace_one(worker.pool, desired, [worker])

    async def roll_back(self, previous: DesiredReplicas) -> None:
        """Undo a failed `reconcile`. If that fails too, keep the workers that are still serving."""
        await self._stop_unstarted()
        try:
            await self.reconcile(previous)
        except DynError as error:
            self._context.console.error(f"Rolling back to the previous settings failed: {error}")
            await self._stop_unstarted()

    async def deregister_stopped(self) -> None:
        """Tell the frontends that the stopped workers will not come back.

        Until then, requests for a model that has no running worker wait instead of failing.
        """
        while self._stopped:
            await self._stopped.pop().deregister()
        self._changed.set()

    async def raise_when_all_parked(self) -> None:
        """Raise `LaunchError` once every worker is parked, unless a change is replacing some."""
        while self._stopped or not all(worker.is_parked for worker in self.workers):
            self._changed.clear()
            await self._changed.wait()
        raise LaunchError(f"No worker is left: {self._last_failure}")

    async def stop_supervising(self) -> None:
        """Stop restarting workers, so that they can be shut down."""
        for task in self._supervisors.values():
            task.cancel()
        await asyncio.gather(*self._supervisors.values(), return_exceptions=True)

    def _find_missing_and_surplus(
        self, desired: DesiredReplicas
    ) -> tuple[list[PreparedPool], list[WorkerReplica]]:
        """Return a pool for each missing worker, and the workers that are parked or not wanted."""
        kept: Counter[PreparedPool] = Counter()
        surplus = []
        for worker in sorted(self.workers, key=lambda worker: not worker.is_serving):
            if worker.is_parked or kept[worker.pool] >= desired.get(worker.pool, 0):
                surplus.append(worker)
            else:
                kept[worker.pool] += 1
        return list((Counter(desired) - kept).elements()), surplus

    async def _replace_one(
        self, pool: PreparedPool, desired: DesiredReplicas, surplus: list[WorkerReplica]
    ) -> None:
        """Start one worker of `pool`. The workers that this stops are removed from `surplus`."""
        # Workers that are down anyway go first, and then those of the pool that is being replaced.
        surplus.sort(key=lambda old: (old.is_serving, old.pool.name != pool.name))
        while surplus:
            slots = [old.slot for old in surplus]
            blocker = self._executor.find_blocker(pool, desired, slots)
            if blocker is None:
                break
            await self._stop(surplus.pop(slots.index(blocker)))
        predecessor = surplus.pop(0) if surplus and surplus[0].pool.name == pool.name else None
        await self._start(pool, desired, predecessor)
        if predecessor:
            await self._stop(predecessor)

    async def _start(
        self, pool: PreparedPool, desired: DesiredReplicas, predecessor: WorkerReplica | None = None
    ) -> None:
        slot = self._executor.reserve(pool, desired, predecessor.slot if predecessor else None)
        worker = WorkerReplica(
            next(self._names), slot, self._context, self._executor, self._directory
        )
        self.workers.append(worker)
        try:
            await worker.start()
        except DynError as error:
            self._last_failure = error.cause if isinstance(error, ChildExited) else str(error)
            raise
        self._supervisors[worker] = self._context.tasks.start(self._supervise(worker))

    async def _supervise(self, worker: WorkerReplica) -> None:
        def on_exit(parked_cause: str | None) -> None:
            worker.announce_exit(is_parked=bool(parked_cause))
            self._last_failure = parked_cause or self._last_failure
            self._changed.set()

        context = self._context
        await supervise(worker, context.settings.fault_tolerance, context.console, on_exit)

    async def _stop_unstarted(self) -> None:
        unstarted = [worker for worker in self.workers if worker not in self._supervisors]
        await wait_all(*map(self._stop, unstarted))

    async def _stop(self, worker: WorkerReplica) -> None:
        supervisor = self._supervisors.pop(worker, None)
        if supervisor:
            supervisor.cancel()
            await asyncio.wait([supervisor])
            self._context.console.show_phase(worker.name, StartupPhase("draining"))
        await worker.stop()
        self.workers.remove(worker)
        self._stopped.append(worker)
        self._executor.release(worker.slot)
