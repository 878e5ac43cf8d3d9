"""One worker's place in the tree, through all of its restarts."""

import asyncio
import shutil
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.tasks import wait_first
from dyn_cli.ipc.control import Drain, StartupPhase, WorkerListening, WorkerUpdate
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.devices.allocator import Placement
from dyn_cli.launcher.discovery.base import WorkerDirectory
from dyn_cli.launcher.executors.ray.job import RAY_MODULE, ray_job
from dyn_cli.launcher.planning.kv_offload import share_of
from dyn_cli.launcher.planning.preflight import PreparedPool
from dyn_cli.launcher.process_manager import ProcessManager
from dyn_cli.process.child import ChildProcess
from dyn_cli.worker.jobs import WorkerJob

EXIT_S = 10  # for a process that has nothing left to serve


@dataclass(frozen=True, slots=True)
class Site:
    """What all workers of a tree have in common."""

    settings: ServerSettings
    audience: WorkerDirectory
    children: ProcessManager
    around: LaunchContext
    gpu_start_locks: defaultdict[str, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )
    """By GPU. Engines size their KV cache from free memory, so only one may start at a time."""


class WorkerReplica:
    child: ChildProcess

    def __init__(
        self, name: str, prepared: PreparedPool, placement: Placement, tier_shares: int, site: Site
    ) -> None:
        self.name = name
        self.prepared = prepared
        self.placement = placement
        self.tier_shares = tier_shares
        """It has one of so many parts of the host tier."""
        self._site = site
        self._fault_tolerance = site.settings.fault_tolerance
        self._console = site.around.console
        self._scratch_dir = site.around.files.folder / name
        self._starts = 0
        self._news = WorkerUpdate(
            id=name,
            model=prepared.card.name,
            pool=prepared.name,
            address="",
            state="starting",
        )

    @property
    def is_serving(self) -> bool:
        return self._news.state == "listening" and self.child.status is None

    @property
    def is_parked(self) -> bool:
        return self._news.state == "parked"

    async def start(self) -> None:
        shutil.rmtree(self._scratch_dir, ignore_errors=True)  # the last one's sockets
        self._scratch_dir.mkdir()
        self._announce(state="starting", restarts=self._starts)
        self._starts += 1
        async with AsyncExitStack() as locks:
            for gpu in sorted(self.placement.gpus):  # one order for all, so that none deadlocks
                if self._site.gpu_start_locks[gpu].locked():
                    waiting = StartupPhase(f"waiting for another worker to start on GPU {gpu}")
                    self._console.show_phase(self.name, waiting)
                await locks.enter_async_context(self._site.gpu_start_locks[gpu])
            listening = await self._start_engine()
        child = self.child
        self._announce(state="listening", address=listening.address, engine=listening.engine)
        await wait_first(
            self._site.audience.linked(self.name),
            child.gone(),
            child.kill_when_frozen(self._fault_tolerance.stall_timeout_s),
        )
        if child.status is not None:
            raise child.build_error(while_starting=True)
        self._console.show_phase(self.name, StartupPhase("ready"), done=True)

    def note_death(self, *, parked: bool) -> None:
        self._announce(state="parked" if parked else "dead")

    async def stop(self) -> None:
        """Its requests finish or move. Those with nowhere to go wait until it is removed."""
        if self.is_serving:
            self.child.send(Drain())
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self.child.gone(), self._fault_tolerance.drain_timeout_s + EXIT_S
                )
        await self._site.children.kill(self.name)
        self._announce(state="dead")

    def remove(self) -> None:
        self._announce(state="removed")
        shutil.rmtree(self._scratch_dir, ignore_errors=True)

    def _announce(self, **changes: object) -> None:
        self._news = replace(self._news, **changes)
        self._site.audience.announce(self._news)

    async def _start_engine(self) -> WorkerListening:
        where = f" on {self.placement.summary}" if self.placement.summary else ""
        self._console.show_phase(self.name, StartupPhase(f"starting{where}"))
        self.child = child = await self._spawn()
        try:
            async with asyncio.timeout(timeout_s := self._fault_tolerance.startup_timeout_s):
                return await child.expect(WorkerListening)
        except TimeoutError:
            await child.kill_with_reason(
                f"did not start within {timeout_s:g} s. If it is only slow, raise "
                "--dyn-startup-timeout"
            )
            raise child.build_error() from None

    async def _spawn(self) -> ChildProcess:
        children, prepared = self._site.children, self.prepared
        if self._site.settings.ray:
            settings = self._site.settings
            job = ray_job(settings, prepared.pool, self._job(), prepared.probe)
            return await children.spawn(self.name, RAY_MODULE, job)
        python = prepared.python.path
        return await children.spawn(
            self.name, "dyn_cli.worker", self._job(), python=python, placement=self.placement
        )

    def _job(self) -> WorkerJob:
        pool, card, tiers = self.prepared.pool, self.prepared.card, self._site.settings.tiers
        own_tokenizer = card.tokenizer_dir if card.tokenizer_dir != card.model_dir else None
        return WorkerJob(
            id=self.name,
            backend=pool.backend.name,
            engine_args=pool.engine_args(card.model_dir, own_tokenizer),
            model=self.prepared.model,
            links=cluster.links if (cluster := self._site.settings.cluster) else None,
            scratch_dir=str(self._scratch_dir),
            fault_tolerance=self._fault_tolerance,
            log_speculation=pool.settings.log_speculation,
            log_outputs=pool.settings.log_outputs,
            log_deltas=pool.settings.log_deltas,
            hf_token=pool.settings.hf_token,
            grammar_backend=pool.settings.grammar_backend,
            grammar_timeout_s=pool.settings.grammar_timeout_s,
            offload=share_of(tiers, self.tier_shares, self._scratch_dir) if tiers else None,
        )
