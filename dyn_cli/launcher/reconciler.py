"""The tree's workers, and how they get from one line-up to another without losing a request."""

import asyncio
import re
import secrets
import socket
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from itertools import count

from dyn_cli.core.errors import ConfigError, DynError, LaunchError
from dyn_cli.core.tasks import TaskSet, wait_all
from dyn_cli.ipc.control import StartupPhase
from dyn_cli.launcher.devices.allocator import DeviceAllocator, GpuDemand
from dyn_cli.launcher.planning.preflight import PreparedPool
from dyn_cli.launcher.supervisor import supervise
from dyn_cli.launcher.worker_group import Site, WorkerReplica

LineUp = Mapping[PreparedPool, int]
"""The number of workers that each pool should have."""


class Reconciler:
    def __init__(self, site: Site, tasks: TaskSet) -> None:
        self.workers: list[WorkerReplica] = []
        self.places = DeviceAllocator(site.around.machine, site.around.environ)
        self._site = site
        self._tasks = tasks
        self._numbers = count()
        self._prefix = _unique_prefix() if site.settings.role == "worker" else "worker"
        self._healing: dict[WorkerReplica, asyncio.Task[None]] = {}
        self._stopped: list[WorkerReplica] = []
        self._news = asyncio.Event()
        self._last_words = ""

    def check(self, line_up: LineUp) -> None:
        if self._site.settings.ray:  # where only the cluster knows
            return
        self.places.check(_gpu_demand(line_up))
        tiers, total = self._site.settings.tiers, sum(line_up.values())
        for worker in self.workers if tiers and not tiers.host.blocks else ():
            if worker.prepared in line_up and worker.tier_shares < total:
                raise ConfigError(
                    f"--dyn-kv-host-size is all divided among {worker.tier_shares} workers. Raise "
                    "dyn-workers in the file and run `dyn reload`, which divides it anew."
                )

    async def become(self, line_up: LineUp) -> None:
        """A new worker starts before an old one stops, where there is room for both.

        If one cannot start, this raises. Requests that have no worker then wait until `forget`.
        """
        kept: Counter[PreparedPool] = Counter()
        surplus = []
        for worker in sorted(self.workers, key=lambda worker: not worker.is_serving):
            if worker.is_parked or kept[worker.prepared] >= line_up.get(worker.prepared, 0):
                surplus.append(worker)
            else:
                kept[worker.prepared] += 1
        missing = list((Counter(line_up) - kept).elements())
        for worker in [old for old in surplus if old.is_parked and old.prepared.gpus.groups]:
            surplus.remove(worker)
            await self._stop(worker)  # so that its replacement gets the same GPUs
        while missing and surplus:
            pool = missing.pop(0)
            surplus.sort(key=lambda old: (old.is_serving, old.prepared.name != pool.name))
            while surplus and not self._has_room(pool, line_up):
                surplus.remove(blocker := self._find_blocker(pool, line_up, surplus))
                await self._stop(blocker)
            is_kin = bool(surplus) and surplus[0].prepared.name == pool.name
            leaving = surplus.pop(0) if is_kin else None
            await self._add(pool, line_up, leaving)
            if leaving:
                await self._stop(leaving)
        await wait_all(*(self._add(pool, line_up) for pool in missing))
        await wait_all(*map(self._stop, surplus))

    async def restore(self, line_up: LineUp) -> None:
        """After `become` has raised. If this fails too, the workers that still serve serve on."""
        await self._stop_the_unstarted()
        try:
            await self.become(line_up)
        except DynError as error:
            self._site.around.console.say(f"The old settings fail too: {error}")
            await self._stop_the_unstarted()

    def forget(self) -> None:
        """Tells the frontends that the stopped workers will not be back."""
        while self._stopped:
            self._stopped.pop().remove()
        self._news.set()

    async def all_parked(self) -> LaunchError:
        while self._stopped or not all(worker.is_parked for worker in self.workers):
            self._news.clear()
            await self._news.wait()
        return LaunchError(f"No worker is left: {self._last_words}")

    async def stop_healing(self) -> None:
        for task in self._healing.values():
            task.cancel()
        await asyncio.gather(*self._healing.values(), return_exceptions=True)

    def _has_room(self, pool: PreparedPool, line_up: LineUp) -> bool:
        """The host tier's size is a total, so it has none for a spare worker. Nor may a cluster."""
        if self._site.settings.ray:
            return len(self.workers) < sum(line_up.values())
        tiers = self._site.settings.tiers
        if tiers and not tiers.host.blocks:
            taken = sum(Fraction(1, worker.tier_shares) for worker in self.workers)
            if taken + Fraction(1, sum(line_up.values())) > 1:
                return False
        return self.places.has_room(pool.gpus, _gpu_demand(line_up))

    def _find_blocker(
        self, pool: PreparedPool, line_up: LineUp, surplus: list[WorkerReplica]
    ) -> WorkerReplica:
        """Return the first old worker whose end frees a GPU that the pool's next worker can use."""
        demand = _gpu_demand(line_up)
        if self._site.settings.ray or self.places.has_room(pool.gpus, demand):
            return surplus[0]  # what is lacking is not a GPU of this machine
        usable = self.places.list_usable_gpus(pool.gpus, demand)
        return next((old for old in surplus if usable & set(old.placement.gpus)), surplus[0])

    async def _add(
        self, pool: PreparedPool, line_up: LineUp, leaving: WorkerReplica | None = None
    ) -> None:
        name = f"{self._prefix}-{next(self._numbers)}"
        demand = {} if self._site.settings.ray else _gpu_demand(line_up)  # Ray places it
        placement = self.places.take(pool.gpus, demand, leaving.placement if leaving else None)
        staying = (worker.tier_shares for worker in self.workers if worker.prepared in line_up)
        shares = max([sum(line_up.values()), *staying])
        self.workers.append(worker := WorkerReplica(name, pool, placement, shares, self._site))
        try:
            await worker.start()
        except DynError as error:
            self._last_words = worker.child.cause(while_starting=True)
            if self.places.is_shared(placement):
                raise type(error)(f"{error}\n{_shared_gpu_hint(worker)}") from error
            raise
        self._healing[worker] = self._tasks.start(self._heal(worker))

    async def _heal(self, worker: WorkerReplica) -> None:
        site = self._site
        cause = await supervise(worker, site.settings.fault_tolerance, site.around.console)
        self._last_words = cause + worker.child.last_lines()
        self._news.set()

    async def _stop_the_unstarted(self) -> None:
        await wait_all(*(self._stop(w) for w in self.workers if w not in self._healing))

    async def _stop(self, worker: WorkerReplica) -> None:
        if healing := self._healing.pop(worker, None):
            healing.cancel()
            await asyncio.wait([healing])
            self._site.around.console.show_phase(worker.name, StartupPhase("draining"))
        await worker.stop()
        self.workers.remove(worker)
        self._stopped.append(worker)
        self.places.give_back(worker.placement)


def _gpu_demand(line_up: LineUp) -> GpuDemand:
    return {pool.gpus: workers for pool, workers in line_up.items()}


def _shared_gpu_hint(worker: WorkerReplica) -> str:
    flag = worker.prepared.gpus.memory_flag or "the engine's memory limit"
    return (
        f"{worker.name} shares {worker.placement.summary} with other workers. If it ran out of GPU "
        f"memory, lower {flag} for the workers there, or name more GPUs in --dyn-gpus."
    )


def _unique_prefix() -> str:
    """Among all launchers of a fleet, and their earlier lives."""
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]).strip("-")
    return f"{host or 'worker'}-{secrets.token_hex(3)}"
