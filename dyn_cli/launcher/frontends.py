"""The frontend processes, and all that a new one must be told."""

import asyncio
import socket
from collections.abc import Callable

from dyn_cli.config.settings import Settings
from dyn_cli.core.errors import DynError
from dyn_cli.core.tasks import Background
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.launcher.children import Children
from dyn_cli.link.control import Accept, Linked, Ready, ServeModel, WorkerUpdate
from dyn_cli.process.child import Child


class Frontends:
    """The launcher keeps the port open, so connections wait there while a frontend restarts."""

    def __init__(
        self, settings: Settings, children: Children, listener: socket.socket, tasks: Background
    ) -> None:
        self.job = FrontendJob(
            listener_fd=listener.fileno(),
            http=settings.http,
            dialects=settings.dialects,
            router=settings.router,
            token_cache_size=settings.token_cache_size,
            patience=settings.patience,
            limits=settings.limits,
        )
        self.children = children
        self.tasks = tasks
        self.models: list[ServeModel] = []
        self.workers: dict[str, WorkerUpdate] = {}
        self.news = asyncio.Condition()
        self.roles = [FrontendRole("frontend", self)]

    async def serve_model(self, plan: ServeModel) -> None:
        """Returns once every frontend can preprocess for it."""
        self.models.append(plan)
        for role in self._running:
            role.child.send(plan)
        await self._all(lambda role: role.has_every_model)

    def announce(self, update: WorkerUpdate) -> None:
        self.workers[update.id] = update
        for role in self._running:
            role.linked.discard(update.id)
            role.child.send(update)

    async def linked(self, worker_id: str) -> None:
        await self._all(lambda role: worker_id in role.linked)

    @property
    def _running(self) -> list["FrontendRole"]:
        return [role for role in self.roles if role.is_running]

    async def _all(self, holds: Callable[["FrontendRole"], bool]) -> None:
        async with self.news:
            await self.news.wait_for(lambda: all(map(holds, self._running)))


class FrontendRole:
    child: Child

    def __init__(self, name: str, frontends: Frontends) -> None:
        self.name = name
        self.is_running = False
        self.linked: set[str] = set()
        self._all = frontends
        self._loaded_models = 0

    @property
    def has_every_model(self) -> bool:
        return self._loaded_models == len(self._all.models)

    async def start(self) -> None:
        known, job = self._all, self._all.job
        self.child = await known.children.spawn(
            self.name, "dyn_cli.frontend", job, fds=[job.listener_fd]
        )
        self.is_running, self.linked, self._loaded_models = True, set(), 0
        for command in (*known.models, *known.workers.values(), Accept()):
            self.child.send(command)
        known.tasks.start(self._follow(self.child))

    def note_death(self, *, parked: bool) -> None:
        """Nobody needs to know."""

    async def _follow(self, child: Child) -> None:
        while self.is_running and child is self.child:
            try:
                match await child.expect(object):
                    case Ready():
                        self._loaded_models += 1
                    case Linked(worker):
                        self.linked.add(worker)
            except DynError:
                self.is_running = child is not self.child
            async with self._all.news:
                self._all.news.notify_all()
