"""The executor that runs workers as child processes on this machine."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from fractions import Fraction

from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import DynError
from dyn_cli.core.tasks import run_in_thread
from dyn_cli.ipc.control import ProbeResult, StartupPhase
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.devices.allocator import DeviceAllocator, GpuDemand
from dyn_cli.launcher.devices.gpu_request import GpuRequest, resolve_gpu_request
from dyn_cli.launcher.executors.base import (
    WorkerSlot,
    count_host_tier_parts,
    count_possible_workers,
)
from dyn_cli.launcher.executors.early_start import EarlyWorkers, build_probe_job
from dyn_cli.launcher.models.source import ModelSource
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.kv_offload import check_tiers
from dyn_cli.launcher.planning.pools import DesiredReplicas, PoolPlan, PreparedPool
from dyn_cli.launcher.process_manager import PROBE_MODULE, WORKER_MODULE
from dyn_cli.process.child import ChildProcess
from dyn_cli.worker.jobs import WorkerJob


class LocalExecutor:
    """An `Executor` that divides this machine's GPUs, cores and host tier among the workers."""

    is_local = True
    takes_commands = True

    def __init__(self, context: LaunchContext) -> None:
        self._context = context
        self._console = context.console
        self._devices = DeviceAllocator(context.machine, context.environ)
        self._early_workers = EarlyWorkers(context)
        self._slots: list[WorkerSlot] = []
        self._leader_address = ""
        self._gpu_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        tiers = context.settings.tiers
        # --dyn-kv-host-size is a total for the machine, while --dyn-kv-host-blocks is per worker.
        self._is_host_tier_divided = tiers is not None and not tiers.host.blocks

    async def check_host(self) -> None:
        tiers = self._context.settings.tiers
        if tiers:
            for message in await run_in_thread(check_tiers, tiers):
                self._console.log(message)

    def find_interpreter(self, pool: PoolPlan) -> Interpreter:
        python = Interpreter.find(pool.settings.python)
        for warning in python.require(pool.backend).warnings:
            self._console.warning(warning)
        return python

    async def start_early(self, pools: Sequence[PoolPlan], pythons: Sequence[Interpreter]) -> None:
        await self._early_workers.start(pools, pythons)

    async def probe(self, pool: PoolPlan, python: Interpreter) -> tuple[Probe, GpuRequest]:
        backend, context = pool.backend, self._context
        prober = self._early_workers.find_prober(pool)
        if not backend.probe_imports_engine:
            probe = await run_in_thread(backend.probe, pool.user_args, len(context.machine.gpus))
        elif prober:
            timeout_s = context.settings.fault_tolerance.stall_timeout_s
            probe = (await prober.expect_unless_stopped(ProbeResult, timeout_s)).probe
        else:
            job = build_probe_job(pool, context)
            result = await context.processes.run_job(
                backend.name, PROBE_MODULE, job, ProbeResult, python.path
            )
            probe = result.probe
        return probe, resolve_gpu_request(pool.settings, probe, context.machine)

    def check_capacity(self, desired: DesiredReplicas) -> None:
        self._devices.check(_compute_gpu_demand(desired))

    async def fetch_weights(self, pool: PreparedPool) -> None:
        source = ModelSource(pool.plan.settings, self._context.processes)
        await source.fetch_weights(pool.card, pool.probe.weights)

    def find_blocker(
        self, pool: PreparedPool, desired: DesiredReplicas, surplus: Sequence[WorkerSlot]
    ) -> WorkerSlot | None:
        demand = _compute_gpu_demand(desired)
        if not self._devices.has_room(pool.gpus, demand):
            usable = self._devices.list_usable_gpus(pool.gpus, demand)
            return next((slot for slot in surplus if usable & set(slot.placement.gpus)), surplus[0])
        if self._is_host_tier_divided:
            used = sum(Fraction(1, slot.host_tier_parts) for slot in self._slots)
            if used + Fraction(1, count_possible_workers(desired)) > 1:
                return surplus[0]
        return None

    def has_room(self, pool: PreparedPool, current: DesiredReplicas) -> bool:
        return self._devices.has_room(pool.gpus, _compute_gpu_demand(current))

    def is_in_the_way(self, slot: WorkerSlot, pool: PreparedPool, current: DesiredReplicas) -> bool:
        usable = self._devices.list_usable_gpus(pool.gpus, _compute_gpu_demand(current))
        return bool(pool.gpus.count) and not usable.isdisjoint(slot.placement.gpus)

    async def keep_spares(self, pools: Sequence[PreparedPool], current: DesiredReplicas) -> None:
        evictable = [slot.placement for slot in self._slots if not slot.pool.state.limits.low]
        placements = {
            pool: self._devices.predict(
                pool.gpus, _compute_gpu_demand({**current, pool: 1}), evictable
            )
            for pool in pools
        }
        await self._early_workers.keep_spares(placements)

    def list_oversized(self, desired: DesiredReplicas) -> list[WorkerSlot]:
        parts = count_possible_workers(desired) if self._is_host_tier_divided else 0
        return [s for s in self._slots if s.pool in desired and s.host_tier_parts < parts]

    def list_undersized(self, desired: DesiredReplicas) -> list[WorkerSlot]:
        demand = _compute_gpu_demand(desired)
        return [s for s in self._slots if self._devices.has_too_few_cores(s.placement, demand)]

    def reserve(
        self, pool: PreparedPool, desired: DesiredReplicas, replaces: WorkerSlot | None
    ) -> WorkerSlot:
        leaving = replaces.placement if replaces else None
        placement = self._devices.allocate(pool.gpus, _compute_gpu_demand(desired), leaving)
        parts = count_host_tier_parts(desired, self._slots)
        slot = WorkerSlot(pool, placement, parts, self._leader_address)
        self._slots.append(slot)
        return slot

    @asynccontextmanager
    async def start_worker(self, slot: WorkerSlot, job: WorkerJob) -> AsyncIterator[ChildProcess]:
        placement = slot.placement
        async with self.lock_gpus(slot, job.id):
            where = f" on {placement.summary}" if placement.summary else ""
            self._console.show_phase(job.id, StartupPhase(f"starting{where}"))
            try:
                yield await self._spawn_worker(slot, job)
            except DynError as error:
                if self._devices.is_shared(placement):
                    error.args = (f"{error}\n{_describe_shared_gpu(job.id, slot)}",)
                raise

    @asynccontextmanager
    async def lock_gpus(self, slot: WorkerSlot, name: str) -> AsyncIterator[None]:
        async with AsyncExitStack() as locks:
            for gpu in sorted(slot.placement.gpus):  # one order for all workers avoids a deadlock
                if self._gpu_locks[gpu].locked():
                    waiting = f"waiting for another worker to start or stop on GPU {gpu}"
                    self._console.show_phase(name, StartupPhase(waiting))
                await locks.enter_async_context(self._gpu_locks[gpu])
            yield

    def release(self, slot: WorkerSlot, *, is_asleep: bool = False) -> None:
        self._slots.remove(slot)
        self._devices.release(slot.placement, is_asleep=is_asleep)

    def begin_shutdown(self) -> None:
        pass

    async def _spawn_worker(self, slot: WorkerSlot, job: WorkerJob) -> ChildProcess:
        processes, placement = self._context.processes, slot.placement
        child = self._early_workers.take(slot.pool, placement)
        if child is None:
            python = slot.pool.python.path
            return await processes.spawn(
                job.id, WORKER_MODULE, job, python=python, placement=placement
            )
        processes.rename(child, job.id)
        child.send(job)
        return child


def _compute_gpu_demand(desired: DesiredReplicas) -> GpuDemand:
    return {pool.gpus: workers for pool, workers in desired.items()}


def _describe_shared_gpu(worker_name: str, slot: WorkerSlot) -> str:
    flag = slot.pool.gpus.memory_flag or "the engine's memory limit"
    return (
        f"{worker_name} shares {slot.placement.summary} with other workers. If it ran out of GPU "
        f"memory, lower {flag} for the workers there, or name more GPUs in --dyn-gpus."
    )
