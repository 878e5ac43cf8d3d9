"""The process tree: how it starts, what it survives, and how it stops."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from dyn_cli.config.limits import Patience
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import LaunchError
from dyn_cli.core.tasks import race, together
from dyn_cli.launcher.children import Children
from dyn_cli.launcher.frontends import Frontends
from dyn_cli.launcher.healing import Role, keep_filled
from dyn_cli.launcher.plan import Pool
from dyn_cli.launcher.preparation import Preparation
from dyn_cli.launcher.surroundings import Surroundings
from dyn_cli.launcher.workers import WorkerRole
from dyn_cli.link.control import Drain, Phase
from dyn_cli.process.child import Child

_EXIT_S = 10  # for a process that has nothing left to serve
_LAST_ERRORS_S = 2
UNCLEAN_EXIT = "did not exit cleanly"


class Tree:
    def __init__(
        self, patience: Patience, frontends: Frontends, children: Children, around: Surroundings
    ) -> None:
        self._patience = patience
        self._frontends = frontends
        self._children = children
        self._around = around
        self._display = around.display
        self._workers: list[WorkerRole] = []
        self._cards: list[ModelCard] = []

    async def start(self, pools: Sequence[Pool]) -> list[ModelCard]:
        """Returns once every worker can serve. One that cannot start ends the launch."""
        # First, so that /live and /health answer throughout a long download.
        self._display.phase("frontend", Phase("starting"))
        await together(*(role.start() for role in self._frontends.roles))
        for pool in pools:
            deaths = (_death(role.child) for role in self._frontends.roles)
            await race(*deaths, self._start_pool(pool))
        return self._cards

    async def heal(self) -> None:
        """Raises once nothing can be served any more."""
        try:
            await race(
                self._keep("frontend", self._frontends.roles), self._keep("worker", self._workers)
            )
        except LaunchError:
            await self._stop_frontends(_LAST_ERRORS_S)  # so that open requests hear of it
            raise

    async def drain(self) -> None:
        """Lets open requests finish, then stops the engines. Nothing is restarted meanwhile."""
        if not self._cards:
            return
        await self._stop_frontends(self._patience.drain_timeout_s + _EXIT_S)
        if serving := [worker.child for worker in self._workers if worker.is_serving]:
            self._display.say(f"Stopping the workers, which get {_EXIT_S} s.")
            await _ask_to_exit(serving, _EXIT_S)
        for child in serving:
            if child.status != 0:
                cause = "It is killed." if child.status is None else child.cause()
                self._display.say(f"{child.name} {UNCLEAN_EXIT}. {cause}")

    async def _start_pool(self, pool: Pool) -> None:
        preparation = Preparation(pool, self._children, self._around)
        prepared = await preparation.run(self._frontends, self._patience.startup_timeout_s)
        self._cards.append(prepared.stages.card)
        surroundings = self._patience, self._frontends, self._children, self._around
        workers = [
            WorkerRole(name, prepared, placement, *surroundings)
            for name, placement in zip(pool.worker_ids, prepared.placements, strict=True)
        ]
        self._workers += workers
        await together(*(worker.start() for worker in workers))

    async def _keep(self, kind: str, roles: Sequence[Role]) -> None:
        endings = []

        async def keep(role: Role) -> None:
            cause = await keep_filled(role, self._patience, self._display)
            endings.append(cause + role.child.last_lines())

        await together(*map(keep, roles))
        raise LaunchError(f"No {kind} is left: {endings[-1]}")

    async def _stop_frontends(self, timeout_s: float) -> None:
        running = [role.child for role in self._frontends.roles if role.is_running]
        await _ask_to_exit(running, timeout_s)


async def _death(child: Child) -> None:
    await child.gone()
    raise child.error()


async def _ask_to_exit(children: Sequence[Child], timeout_s: float) -> None:
    for child in children:
        child.send(Drain())
    with suppress(TimeoutError):
        await asyncio.wait_for(together(*(child.gone() for child in children)), timeout_s)
