"""The frontend processes, and all that a new one must be told."""

import asyncio
import socket
from collections import deque
from typing import NoReturn

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import DynError, ErrorInfo, LaunchError
from dyn_cli.core.tasks import TaskSet, wait_all, wait_first
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.ipc.control import (
    DropModel,
    ModelLoaded,
    ModelSpec,
    SetDefaultModel,
    StartAccepting,
    StartupPhase,
    WorkerLinked,
    WorkerUpdate,
)
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.process_manager import ProcessManager
from dyn_cli.launcher.supervisor import supervise
from dyn_cli.process.child import ChildProcess, drain_children


class FrontendGroup:
    """The launcher keeps the port open, so connections wait there while a frontend restarts."""

    def __init__(
        self,
        settings: ServerSettings,
        listener: socket.socket,
        around: LaunchContext,
        children: ProcessManager,
        tasks: TaskSet,
    ) -> None:
        self._fault_tolerance = settings.fault_tolerance
        self._console = around.console
        self.is_accepting = False
        self.children = children
        self.tasks = tasks
        self.models: dict[str, ModelSpec] = {}
        self.workers: dict[str, WorkerUpdate] = {}
        self.news = asyncio.Event()
        count = settings.frontends
        names = [f"frontend-{n}" for n in range(count)] if count > 1 else ["frontend"]
        self.addresses = [str(around.files.folder / name) for name in names]
        self.roles = [
            FrontendReplica(name, _job(settings, listener, address, self.addresses), self)
            for name, address in zip(names, self.addresses, strict=True)
        ]

    @property
    def is_informed(self) -> bool:
        return True  # one that restarts is told all before it takes a connection

    @property
    def running(self) -> list["FrontendReplica"]:
        return [role for role in self.roles if role.is_running]

    async def start(self, *, accepting: bool = True) -> None:
        self._console.show_phase("frontend", StartupPhase("starting"))
        await wait_all(*(role.start() for role in self.roles))
        if accepting:
            self.accept()

    def accept(self) -> None:
        self.is_accepting = True
        for role in self.running:
            role.child.send(StartAccepting())

    async def first_death(self) -> NoReturn:
        await wait_first(*(role.child.gone() for role in self.roles))
        raise next(role.child for role in self.roles if role.child.status is not None).build_error()

    async def keep(self) -> NoReturn:
        endings = []

        async def keep(role: FrontendReplica) -> None:
            cause = await supervise(role, self._fault_tolerance, self._console)
            endings.append(cause + role.child.last_lines())

        await wait_all(*map(keep, self.roles))
        raise LaunchError(f"No frontend is left: {endings[-1]}")

    async def stop(self, timeout_s: float) -> None:
        await drain_children([role.child for role in self.running], timeout_s)

    async def serve_model(self, plan: ModelSpec) -> None:
        """Returns once every frontend can preprocess for it, and raises if one cannot."""
        if plan.helpers:
            self._console.show_phase("frontend", StartupPhase("starting the preprocessor"))
        earlier = self.models.get(name := plan.card.name)
        self.models[name] = plan
        for failure in filter(None, await wait_all(*(role.load(plan) for role in self.running))):
            if earlier:
                self.models[name] = earlier
                await wait_all(*(role.load(earlier) for role in self.running))
            else:
                self.drop_model(name)
            raise failure.error()
        self._console.show_phase("frontend", StartupPhase("listening"), done=True)

    def drop_model(self, name: str) -> None:
        del self.models[name]
        self.workers = {key: known for key, known in self.workers.items() if known.model != name}
        for role in self.running:
            role.child.send(DropModel(name))

    def put_first(self, name: str) -> None:
        self.models = {name: self.models[name]} | self.models
        for role in self.running:
            role.child.send(SetDefaultModel(name))

    def announce(self, update: WorkerUpdate) -> None:
        self.workers[update.id] = update
        if update.state in ("removed", "unlisted"):
            del self.workers[update.id]
        for role in self.running:
            role.linked.discard(update.id)
            role.child.send(update)

    async def linked(self, worker_id: str) -> None:
        while not all(worker_id in role.linked for role in self.running):
            self.news.clear()
            await self.news.wait()


class FrontendReplica:
    child: ChildProcess

    def __init__(self, name: str, job: FrontendJob, frontends: FrontendGroup) -> None:
        self.is_running = False
        self.linked: set[str] = set()
        self._name = name
        self._job = job
        self._all = frontends
        self._loads: deque[asyncio.Future[ErrorInfo | None]] = deque()

    async def start(self) -> None:
        known, job = self._all, self._job
        self.child = child = await known.children.spawn(
            self._name, "dyn_cli.frontend", job, fds=[job.listener_fd]
        )
        self.is_running, self.linked, self._loads = True, set(), deque()
        known.tasks.start(self._follow(child, self._loads))
        loads = [self.load(plan) for plan in known.models.values()]
        for update in known.workers.values():
            child.send(update)
        if known.is_accepting:
            child.send(StartAccepting())
        await wait_first(
            wait_all(*loads), child.kill_when_frozen(job.fault_tolerance.stall_timeout_s)
        )
        for failure in filter(None, (load.result() for load in loads if not load.cancelled())):
            await child.kill_with_reason(
                f"cannot load its preprocessor: {failure.message.rstrip('.')}"
            )
            raise child.build_error()

    def note_death(self, *, parked: bool) -> None:
        """Nobody needs to know."""

    def load(self, plan: ModelSpec) -> asyncio.Future[ErrorInfo | None]:
        """A death is no failure here, since the next frontend is told again."""
        self.child.send(plan)
        self._loads.append(asyncio.get_running_loop().create_future())
        return self._loads[-1]

    async def _follow(
        self, child: ChildProcess, loads: deque[asyncio.Future[ErrorInfo | None]]
    ) -> None:
        try:
            while True:
                match await child.expect(object):
                    case ModelLoaded(failure) if not (load := loads.popleft()).done():
                        load.set_result(failure)
                    case WorkerLinked(worker):
                        self.linked.add(worker)
                        self._all.news.set()
        except DynError:
            self.is_running &= child is not self.child
            self._all.news.set()
            for load in loads:
                if not load.done():
                    load.set_result(None)


def _job(
    settings: ServerSettings, listener: socket.socket, address: str, every: list[str]
) -> FrontendJob:
    return FrontendJob(
        listener_fd=listener.fileno(),
        address=address,
        siblings=[other for other in every if other != address],
        http=settings.http,
        links=settings.cluster.links if settings.cluster else None,
        api=settings.api,
        router=settings.router,
        token_cache_size=settings.token_cache_size,
        fault_tolerance=settings.fault_tolerance,
        limits=settings.limits,
    )
