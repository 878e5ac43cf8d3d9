"""Starts a server's first workers before their engine has checked its arguments.

Importing an engine takes many seconds. A probe process of its own would import it once more before
any worker could begin, so the workers run the probe themselves, and then wait for their job.

A process cannot change its GPUs or cores after the import, and only the probe can say how many GPUs
a worker needs. So the number is guessed from the flags. A wrong guess costs only the extra
import.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.devices.allocator import DeviceAllocator, Placement
from dyn_cli.launcher.devices.gpu_request import resolve_gpu_request
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import PoolPlan, PreparedPool
from dyn_cli.launcher.process_manager import WORKER_MODULE
from dyn_cli.process.child import ChildProcess
from dyn_cli.worker.jobs import ProbeJob


class _EarlyWorker(NamedTuple):
    """A worker process that has no job yet."""

    pool: PoolPlan
    placement: Placement
    child: ChildProcess


class EarlyWorkers:
    """The processes that were started early, until each is taken or killed."""

    def __init__(self, context: LaunchContext) -> None:
        self._context = context
        self._workers: list[_EarlyWorker] = []
        self._spares: dict[tuple[str, str], _EarlyWorker] = {}
        """For models that are loaded on demand: one process for each interpreter and backend."""

    async def start(self, pools: Sequence[PoolPlan], pythons: Sequence[Interpreter]) -> None:
        """Start the workers of every pool whose backend allows it, each with the pool's probe."""
        placements = []
        with suppress(ConfigError):  # the real probe and checks will explain the mistake
            placements = self._guess_placements(pools)
        for pool, python, planned in zip(pools, pythons, placements, strict=False):
            for placement in planned if pool.backend.gpu_count_flags is not None else ():
                job = build_probe_job(pool, self._context)
                child = await self._context.processes.spawn(
                    pool.backend.name,
                    WORKER_MODULE,
                    job,
                    python=python.path,
                    placement=placement,
                    echo=False,
                )
                self._workers.append(_EarlyWorker(pool, placement, child))

    async def keep_spares(self, placements: Mapping[PreparedPool, Placement]) -> None:
        """Keep spare processes for the next workers of these pools, and kill all others."""
        wanted = {
            _identify_engine(pool): pool
            for pool in reversed(list(placements))
            if pool.plan.backend.gpu_count_flags is not None
        }
        for key, spare in list(self._spares.items()):
            if not (key in wanted and _is_same_place(spare.placement, placements[wanted[key]])):
                self._spares.pop(key).child.kill()
        for key in wanted.keys() - self._spares.keys():
            pool, context = wanted[key], self._context
            placement = placements[pool]
            child = await context.processes.spawn(
                f"spare-{pool.plan.backend.name}",
                WORKER_MODULE,
                replace(build_probe_job(pool.plan, context), preloads=True),
                python=pool.python.path,
                placement=placement,
                echo=False,
            )
            self._spares[key] = _EarlyWorker(pool.plan, placement, child)

    def find_prober(self, pool: PoolPlan) -> ChildProcess | None:
        """Return a process that will report the pool's `ProbeResult`."""
        return next((worker.child for worker in self._workers if worker.pool is pool), None)

    def take(self, pool: PreparedPool, placement: Placement) -> ChildProcess | None:
        """Return a process with this placement. If the pool has only others, kill one of those."""

        def fits(worker: _EarlyWorker) -> bool:
            return _is_same_place(worker.placement, placement) and worker.child.status is None

        own = (each for each in self._workers if each.pool is pool.plan)
        worker = max(own, key=fits, default=None)
        if worker is None:
            spare = self._spares.get(_identify_engine(pool))
            return self._spares.pop(_identify_engine(pool)).child if spare and fits(spare) else None
        self._workers.remove(worker)
        if fits(worker):
            return worker.child
        worker.child.kill()
        return None

    def _guess_placements(self, pools: Sequence[PoolPlan]) -> list[list[Placement]]:
        """Return the placements that each pool's workers will get, if the guesses are right."""
        machine = self._context.machine
        devices = DeviceAllocator(machine, self._context.environ)
        demand = {}
        for pool in pools:
            request = resolve_gpu_request(
                pool.settings, _guess_probe(pool, len(machine.gpus)), machine
            )
            demand[request] = pool.settings.workers.low
        devices.check(demand)
        return [[devices.allocate(each, demand) for _ in range(n)] for each, n in demand.items()]


def _is_same_place(first: Placement, second: Placement) -> bool:
    return (first.env, first.cores) == (second.env, second.cores)


def _identify_engine(pool: PreparedPool) -> tuple[str, str]:
    return pool.python.path, pool.plan.backend.name


def build_probe_job(pool: PoolPlan, context: LaunchContext) -> ProbeJob:
    visible_gpus = len(context.machine.gpus)
    return ProbeJob(
        backend=pool.backend.name, engine_args=pool.user_args, visible_gpus=visible_gpus
    )


def _guess_probe(pool: PoolPlan, visible_gpus: int) -> Probe:
    backend = pool.backend
    if not backend.probe_imports_engine:
        return backend.probe(pool.user_args, visible_gpus)
    sizes = {
        backend.aliases.get(flag.name, flag.name): int(flag.values[0])
        for flag in pool.flags
        if flag.values and re.fullmatch("[0-9]{1,4}", flag.values[0])
    }
    gpus = math.prod(sizes.get(name, 1) for name in backend.gpu_count_flags or ())
    return Probe(gpus_per_worker=gpus if visible_gpus else 0)
