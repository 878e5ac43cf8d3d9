"""Getting from the running workers to the desired ones without losing a request."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from itertools import count

from dyn_cli.core.errors import DynError, LaunchError
from dyn_cli.core.tasks import wait_all
from dyn_cli.ipc.control import StartupPhase
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.base import WorkerDirectory
from dyn_cli.launcher.executors.base import Executor, WorkerSlot
from dyn_cli.launcher.planning.pools import DesiredReplicas, PreparedPool
from dyn_cli.launcher.supervisor import supervise
from dyn_cli.launcher.worker_replica import WorkerReplica
from dyn_cli.process.child import get_cause


class Reconciler:
    """The owner of a server's workers, which starts, supervises and stops them.

    The reconciler does not know where the desired counts come from. A change is a call of
    `reconcile`, then of `roll_back` if that raised, and finally of `deregister_stopped`. The caller
    must run one change at a time. Between changes, the autoscaler calls `add_soon` and
    `remove_soon`, which return at once. A change begins with `settle`, which ends their work.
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
        self._starting: dict[WorkerReplica, asyncio.Task[None]] = {}
        self.leaving: dict[WorkerReplica, asyncio.Task[None]] = {}
        """The workers that `remove_soon` is stopping. They still have their slots."""
        self._sleeping: dict[PreparedPool, WorkerReplica] = {}
        self._changed = asyncio.Event()
        self._last_failure = ""

    async def reconcile(self, desired: DesiredReplicas) -> None:
        """Start and stop workers until each pool has its desired number.

        Old workers are replaced one at a time. A new worker starts before the old one stops if the
        executor has room for both. This raises if a worker cannot start.
        """
        missing, surplus = self._find_missing_and_surplus(desired)
        for pool in self._sleeping.keys() - desired.keys():
            await self.stop_sleeper(pool)
        oversized = self._executor.list_oversized(desired)
        for worker in [w for w in self.workers if w.slot in oversized and w not in surplus]:
            self._context.console.info(f"Replacing {worker.name}, to divide the host tier anew.")
            await self._replace_one(worker.pool, desired, [worker])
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

    async def stop_model(self, name: str) -> None:
        await wait_all(*(self._stop(w) for w in list(self.workers) if w.pool.card.name == name))

    async def replace_worker(self, worker: WorkerReplica, desired: DesiredReplicas) -> None:
        await self._replace_one(worker.pool, desired, [worker])

    def count_workers(self, pools: Iterable[PreparedPool]) -> dict[PreparedPool, int]:
        """Return each pool's number of workers, with those that start and without those leaving."""
        counts = Counter(worker.pool for worker in self.workers if worker not in self.leaving)
        return {pool: counts[pool] for pool in pools}

    def add_soon(
        self, pool: PreparedPool, desired: DesiredReplicas, on_done: Callable[[str | None], None]
    ) -> None:
        """Begin to start a worker. `on_done` gets the cause if it fails, and None if it serves."""
        worker = self._create_worker(pool, desired, None)

        async def start() -> None:
            try:
                await self._start_and_supervise(worker)
            except (DynError, OSError) as error:
                del self._starting[worker]
                self._context.console.error(str(error))
                on_done(get_cause(error))
                self.remove_soon(worker, lambda: None)
            else:
                del self._starting[worker]
                on_done(None)

        self._starting[worker] = self._context.tasks.start(start())

    def remove_soon(
        self, worker: WorkerReplica, on_done: Callable[[], None], *, may_sleep: bool = False
    ) -> None:
        """Begin to drain a worker, or cancel its start. With `may_sleep`, it may stay alive."""

        async def remove() -> None:
            await self._stop(worker, may_sleep=may_sleep)
            await self.deregister_stopped()
            del self.leaving[worker]
            on_done()

        if worker not in self.leaving:  # Its start may fail just as it is cancelled.
            self.leaving[worker] = self._context.tasks.start(remove())

    async def settle(self, changing: Collection[PreparedPool]) -> None:
        """Cancel the starts of the pools that a command changes, and wait for leaving workers."""
        for worker in [worker for worker in self._starting if worker.pool in changing]:
            self.remove_soon(worker, lambda: None)
        while self.leaving:
            await asyncio.wait(self.leaving.values())

    def is_asleep(self, pool: PreparedPool) -> bool:
        return pool in self._sleeping

    async def roll_back(self, previous: DesiredReplicas) -> None:
        """Undo a failed `reconcile`. If that fails too, keep the workers that are still serving."""
        await self.stop_unstarted()
        try:
            await self.reconcile(previous)
        except DynError as error:
            self._context.console.error(f"Rolling back to the previous settings failed: {error}")
            await self.stop_unstarted()

    async def deregister_stopped(self) -> None:
        """Tell the frontends that the stopped workers will not come back.

        Until then, requests for a model that has no running worker wait instead of failing.
        """
        while self._stopped:
            await self._stopped.pop().deregister()
        self._changed.set()

    async def raise_when_all_parked(self, can_recover: Callable[[], bool]) -> None:
        """Raise `LaunchError` once every worker is parked, unless a change is replacing some."""
        while self._stopped or can_recover() or not all(w.is_parked for w in self._list_needed()):
            self._changed.clear()
            await self._changed.wait()
        raise LaunchError(f"No worker is left: {self._last_failure}")

    async def stop_supervising(self) -> None:
        """Stop restarting workers, so that they can be shut down."""
        tasks = [*self._supervisors.values(), *self._starting.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _list_needed(self) -> list[WorkerReplica]:
        """Return the workers that generate, because prefill workers alone serve nothing."""
        return [w for w in self.workers if w.pool.plan.role != "prefill"] or self.workers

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
        await self._start_and_supervise(self._create_worker(pool, desired, predecessor))

    def _create_worker(
        self, pool: PreparedPool, desired: DesiredReplicas, predecessor: WorkerReplica | None
    ) -> WorkerReplica:
        """Reserve a slot, for the pool's sleeping worker if that has the same GPUs."""
        slot = self._executor.reserve(pool, desired, predecessor.slot if predecessor else None)
        worker = self._sleeping.get(pool)
        if worker and worker.child.status is None and _is_same_place(worker.slot, slot):
            worker.slot = slot
            del self._sleeping[pool]
        else:
            worker = WorkerReplica(
                next(self._names), slot, self._context, self._executor, self._directory
            )
        self.workers.append(worker)
        return worker

    async def _start_and_supervise(self, worker: WorkerReplica) -> None:
        await self.stop_sleeper(worker.pool)  # It has a copy of the weights in host memory.
        try:
            await worker.start()
        except DynError as error:
            self._last_failure = get_cause(error)
            raise
        self._supervisors[worker] = self._context.tasks.start(self._supervise(worker))

    async def _supervise(self, worker: WorkerReplica) -> None:
        def on_exit(parked_cause: str | None) -> None:
            worker.announce_exit(is_parked=bool(parked_cause))
            self._last_failure = parked_cause or self._last_failure
            self._changed.set()

        context = self._context
        await supervise(worker, context.settings.fault_tolerance, context.console, on_exit)

    async def stop_unstarted(self) -> None:
        busy = {*self._supervisors, *self._starting, *self.leaving}
        unstarted = [worker for worker in self.workers if worker not in busy]
        await wait_all(*map(self._stop, unstarted))

    async def stop_sleeper(self, pool: PreparedPool) -> None:
        """Stop the pool's sleeping worker, if it has one."""
        worker = self._sleeping.pop(pool, None)
        if worker:
            await worker.stop()
            await worker.deregister()

    async def _stop(self, worker: WorkerReplica, *, may_sleep: bool = False) -> None:
        starting = self._starting.pop(worker, None)
        if starting:
            starting.cancel()
            await asyncio.wait([starting])
        supervisor = self._supervisors.pop(worker, None)
        if supervisor:
            supervisor.cancel()
            await asyncio.wait([supervisor])
            self._context.console.show_phase(worker.name, StartupPhase("draining"))
        pool, engine = worker.pool, worker.pool.state.engine
        can_sleep = engine and engine.can_sleep and self._executor.takes_commands and not starting
        lock = self._executor.lock_gpus(worker.slot, worker.name)
        async with lock if worker.is_serving else nullcontext():
            if may_sleep and can_sleep and worker.is_serving and pool not in self._sleeping:
                await worker.sleep()
            else:
                await worker.stop()
        if worker.is_asleep:
            self._context.console.show_phase(worker.name, StartupPhase("asleep"), done=True)
            self._sleeping[pool] = worker
        self.workers.remove(worker)
        self._stopped.append(worker)
        self._executor.release(worker.slot, is_asleep=worker.is_asleep)


def _is_same_place(old: WorkerSlot, new: WorkerSlot) -> bool:
    return (old.placement.gpus, old.host_tier_parts) == (new.placement.gpus, new.host_tier_parts)
