"""Discovery over control sockets, for the frontends that this launcher has started itself."""

import asyncio
from collections import deque
from collections.abc import Sequence

from dyn_cli.core.errors import DynError, ErrorInfo
from dyn_cli.core.tasks import wait_all
from dyn_cli.ipc.control import (
    ControlCommand,
    DropModel,
    ModelLoaded,
    ModelOnDemand,
    ModelSpec,
    PauseModel,
    SetDefaultModel,
    StartupPhase,
    WorkerLinked,
    WorkerUpdate,
    WorkerWanted,
)
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.process.child import ChildProcess

ModelLoad = asyncio.Future[ErrorInfo | None]
"""The outcome of asking one frontend to load a model: the error, or None."""


class FrontendConnection:
    """One running frontend process, as the directory sees it."""

    def __init__(self, child: ChildProcess) -> None:
        self.child = child
        self.linked_workers: set[str] = set()
        self._pending_loads: deque[ModelLoad] = deque()

    def load_model(self, model: ModelSpec) -> ModelLoad:
        """Ask the frontend to load a model. It replies in the order of the requests."""
        self.child.send(model)
        self._pending_loads.append(asyncio.get_running_loop().create_future())
        return self._pending_loads[-1]

    def finish_load(self, failure: ErrorInfo | None) -> None:
        """Resolve the oldest pending load."""
        load = self._pending_loads.popleft()
        if not load.done():
            load.set_result(failure)

    def close(self) -> None:
        """Resolve all pending loads as successes: the frontend's successor loads every model."""
        while self._pending_loads:
            self.finish_load(None)


class LocalDirectory:
    """A `WorkerDirectory` that sends each change to the frontends, and replays all to a new one."""

    def __init__(self, context: LaunchContext) -> None:
        self.models: dict[str, ModelSpec] = {}
        self.workers: dict[str, WorkerUpdate] = {}
        self.frontends: list[FrontendConnection] = []
        self.worker_wanted = asyncio.Event()
        """Set when a frontend has a request for a model that has no worker."""
        self._notices: dict[tuple[type, str], ModelOnDemand | PauseModel] = {}
        self._console = context.console
        self._tasks = context.tasks
        self._changed = asyncio.Condition()

    def add_frontend(self, child: ChildProcess) -> list[ModelLoad]:
        """Send all models and workers to a new frontend, and keep it up to date until it exits."""
        frontend = FrontendConnection(child)
        self.frontends.append(frontend)
        self._tasks.start(self._read_reports(frontend))
        loads = [frontend.load_model(model) for model in self.models.values()]
        for command in (*self.workers.values(), *self._notices.values()):
            child.send(command)
        return loads

    async def register_model(self, model: ModelSpec) -> None:
        """Wait until every frontend has loaded the model. If one cannot, undo the change."""
        if model.helpers:
            self._console.show_phase("frontend", StartupPhase("starting the preprocessor"))
        name = model.card.name
        previous = self.models.get(name)
        failure = await self._load_everywhere(model)
        if failure:
            if previous:
                await self._load_everywhere(previous)
            else:
                self.remove_model(name)
            raise failure.to_error()
        self._console.show_phase("frontend", StartupPhase("listening"), done=True)

    def remove_model(self, name: str) -> None:
        """Stop serving a model, and forget its workers."""
        del self.models[name]
        self.workers = {key: worker for key, worker in self.workers.items() if worker.model != name}
        self._notices = {key: each for key, each in self._notices.items() if each.name != name}
        self._broadcast(DropModel(name))

    def notify(self, command: ModelOnDemand | PauseModel) -> None:
        """Tell the frontends, and any that start later, how to treat a model's requests."""
        if self._notices.get((type(command), command.name)) != command:
            self._notices[type(command), command.name] = command
            self._broadcast(command)

    def retain_models(self, names: Sequence[str]) -> None:
        default = names[0]
        self.models = {default: self.models[default]} | self.models
        self._broadcast(SetDefaultModel(default))
        for name in self.models.keys() - set(names):
            self.remove_model(name)

    def announce(self, update: WorkerUpdate) -> None:
        self.workers[update.id] = update
        if update.state in ("removed", "unlisted"):
            del self.workers[update.id]
        for frontend in self.frontends:
            frontend.linked_workers.discard(update.id)
        self._broadcast(update)

    async def wait_until_routable(self, worker_id: str) -> None:
        async with self._changed:
            await self._changed.wait_for(
                lambda: all(worker_id in frontend.linked_workers for frontend in self.frontends)
            )

    def _broadcast(self, command: ControlCommand) -> None:
        for frontend in self.frontends:
            frontend.child.send(command)

    async def _load_everywhere(self, model: ModelSpec) -> ErrorInfo | None:
        self.models[model.card.name] = model
        failures = await wait_all(*(frontend.load_model(model) for frontend in self.frontends))
        return next(filter(None, failures), None)

    async def _read_reports(self, frontend: FrontendConnection) -> None:
        try:
            while True:
                match await frontend.child.expect(object):
                    case ModelLoaded(failure):
                        frontend.finish_load(failure)
                    case WorkerWanted():
                        self.worker_wanted.set()
                    case WorkerLinked(worker_id):
                        frontend.linked_workers.add(worker_id)
                        await self._notify()
        except DynError:  # the frontend has exited
            self.frontends.remove(frontend)
            frontend.close()
            await self._notify()

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
