"""The process tree: how it starts, what it survives, and how it stops."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from dyn_cli.config.settings import Settings
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import LaunchError
from dyn_cli.core.tasks import race, together
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.launcher.children import Children
from dyn_cli.launcher.offload import share_of
from dyn_cli.launcher.placement import Placement
from dyn_cli.launcher.plan import Pool
from dyn_cli.launcher.preparation import Preparation, PreparedPool
from dyn_cli.launcher.surroundings import Surroundings
from dyn_cli.link.control import Drain, Linked, Phase, Ready, WorkerUpdate
from dyn_cli.process.child import Child
from dyn_cli.worker.jobs import WorkerJob

_EXIT_S = 10  # for a process that has nothing left to serve
_MAX_HEARTBEAT_S = 0.25
HUNG_AT_EXIT = "did not exit by itself, so it is killed."


@dataclass(slots=True)
class _Worker:
    child: Child
    update: WorkerUpdate
    listening: bool = False


class Tree:
    def __init__(self, settings: Settings, children: Children, around: Surroundings) -> None:
        self._settings = settings
        self._children = children
        self._around = around
        self._display = around.display
        self._frontend: Child | None = None
        self._workers: list[_Worker] = []
        self._cards: list[ModelCard] = []

    async def start(self, pools: Sequence[Pool], listener: socket.socket) -> list[ModelCard]:
        """Returns once every worker can serve. Any death before then ends the launch."""
        settings = self._settings
        job = FrontendJob(
            listener_fd=listener.fileno(),
            http=settings.http,
            dialects=settings.dialects,
            router=settings.router,
            stall_timeout_s=settings.stall_timeout_s,
            drain_timeout_s=settings.drain_timeout_s,
        )
        # First, so that /live and /health answer throughout a long download.
        self._display.phase("frontend", Phase("starting"))
        frontend = self._frontend = await self._children.spawn(
            "frontend", "dyn_cli.frontend", job, fds=[listener.fileno()]
        )
        for pool in pools:
            await race(self._start_pool(pool, frontend), _death(frontend))
        return self._cards

    async def watch(self) -> None:
        """Raises once nothing can be served any more."""
        assert self._frontend
        await race(_death(self._frontend), self._outlive_workers(self._frontend))

    async def drain(self) -> None:
        """Lets open requests finish, then stops the engines. Raises if they had all died."""
        serving = [worker.child for worker in self._workers if worker.listening]
        if not (self._frontend and serving):
            return
        await _ask_to_exit([self._frontend], self._settings.drain_timeout_s + _EXIT_S)
        self._display.say(f"Stopping the workers, which get {_EXIT_S} s.")
        await _ask_to_exit(serving, _EXIT_S)
        for child in serving:
            if child.status is None:
                self._display.say(f"{child.name} {HUNG_AT_EXIT}")
        if all(child.status for child in serving):
            raise _none_left(serving[-1])

    async def _start_pool(self, pool: Pool, frontend: Child) -> None:
        preparation = Preparation(pool, self._children, self._around)
        prepared = await preparation.run(frontend, self._settings.startup_timeout_s)
        self._cards.append(prepared.stages.card)
        workers = [
            await self._spawn_worker(prepared, worker_id, placement, frontend)
            for worker_id, placement in zip(pool.worker_ids, prepared.placements, strict=True)
        ]
        try:
            async with asyncio.timeout(self._settings.startup_timeout_s):
                deaths = (_death(worker.child, " while starting") for worker in workers)
                await race(self._link(workers, frontend), *deaths)
        except TimeoutError:
            late = next((worker.child for worker in workers if not worker.listening), frontend)
            raise LaunchError(
                f"{late.name} did not start within {self._settings.startup_timeout_s:g} s. If it "
                f"is only slow, raise --dyn-startup-timeout.{late.last_lines()}"
            ) from None

    async def _spawn_worker(
        self, prepared: PreparedPool, worker_id: str, placement: Placement, frontend: Child
    ) -> _Worker:
        pool, card = prepared.pool, prepared.stages.card
        scratch_dir = self._around.files.scratch_dir(worker_id)
        own_tokenizer = card.tokenizer_dir if card.tokenizer_dir != card.model_dir else None
        tiers = pool.settings.tiers
        job = WorkerJob(
            backend=pool.backend.name,
            engine_args=pool.engine_args(card.model_dir, own_tokenizer),
            card=card,
            postprocessor=prepared.stages.postprocessor,
            address=str(scratch_dir / "link"),
            scratch_dir=str(scratch_dir),
            heartbeat_s=min(self._settings.stall_timeout_s / 10, _MAX_HEARTBEAT_S),
            drain_timeout_s=self._settings.drain_timeout_s,
            log_speculation=pool.settings.log_speculation,
            grammar_backend=pool.settings.grammar_backend,
            grammar_timeout_s=pool.settings.grammar_timeout_s,
            offload=share_of(tiers, len(pool.worker_ids), scratch_dir) if tiers else None,
        )
        where = f" on {placement.summary}" if placement.summary else ""
        self._display.phase(worker_id, Phase(f"starting{where}"))
        child = await self._children.spawn(
            worker_id, "dyn_cli.worker", job, python=prepared.python.path, placement=placement
        )
        update = WorkerUpdate(id=worker_id, model=card.name, address=job.address, state="starting")
        frontend.send(update)
        self._workers.append(worker := _Worker(child, update))
        return worker

    async def _link(self, workers: Sequence[_Worker], frontend: Child) -> None:
        async def announce(worker: _Worker) -> None:
            await worker.child.expect(Ready)
            worker.listening = True
            frontend.send(msgspec.structs.replace(worker.update, state="listening"))

        async def confirm() -> None:
            unlinked = {worker.child.name for worker in workers}
            while unlinked:
                linked = await frontend.expect(Linked)
                unlinked.discard(linked.worker)
                self._display.phase(linked.worker, Phase("ready"), done=True)

        await together(confirm(), *map(announce, workers))

    async def _outlive_workers(self, frontend: Child) -> None:
        async def outlive(worker: _Worker) -> None:
            await worker.child.gone()
            frontend.send(msgspec.structs.replace(worker.update, state="dead"))
            if not (left := sum(other.child.status is None for other in self._workers)):
                raise _none_left(worker.child)
            self._display.say(f"{worker.child.cause()} Workers left: {left}.")

        await together(*map(outlive, self._workers))


async def _death(child: Child, when: str = "") -> None:
    await child.gone()
    raise child.error(when)


def _none_left(last: Child) -> LaunchError:
    return LaunchError(f"No worker is left: {last.cause()}{last.last_lines()}")


async def _ask_to_exit(children: Sequence[Child], timeout_s: float) -> None:
    for child in children:
        child.send(Drain())
    with suppress(TimeoutError):
        await asyncio.wait_for(together(*(child.gone() for child in children)), timeout_s)
