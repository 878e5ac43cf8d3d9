"""The frontend's life: follow the launcher's commands, serve, drain."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

from dyn_cli.core.errors import DynError, Failure
from dyn_cli.core.tasks import race, task_group, together
from dyn_cli.frontend.app import build_app
from dyn_cli.frontend.http.middleware import Gate
from dyn_cli.frontend.http.server import HttpServer
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.models.manager import Membership
from dyn_cli.frontend.models.registry import Fleet
from dyn_cli.frontend.monitoring.collector import Overview
from dyn_cli.frontend.monitoring.metrics import Metrics
from dyn_cli.frontend.serving.admission import Queue
from dyn_cli.ipc.control import (
    Accept,
    Command,
    Drain,
    DropModel,
    Linked,
    Loaded,
    PutFirst,
    ServeModel,
    WorkerUpdate,
)
from dyn_cli.ipc.parent import Parent
from dyn_cli.ipc.snapshots import offering

_LINKING_S = 1
_SHUT_DOWN = "The server shut down before this answer was complete."


class Frontend:
    def __init__(self, job: FrontendJob, parent: Parent) -> None:
        self._job = job
        self._parent = parent
        self._fleet = Fleet(Queue(job.limits.max_queue))
        metrics = Metrics()
        name = Path(job.address).name if job.siblings else ""
        self._overview = Overview(self._fleet, metrics, job.router, name, job.siblings)
        self._gate = Gate(job.http.api_keys, metrics.count_request)
        app = build_app(job, self._overview, self._gate)
        self._server = HttpServer(app, job.http, job.limits)
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._informed = asyncio.Event()
        self._must_leave = asyncio.Event()

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._make_way)
        async with offering(self._job.address, self._overview.share):
            serving = together(self._serve(), self._leave_when_asked())
            await race(serving, self._parent.follow(self._note), self._obey())

    async def _serve(self) -> None:
        """After a restart, connections wait until this frontend can do more than refuse them."""
        await race(self._informed.wait(), self._must_leave.wait())
        await self._server.serve_on(self._job.listener_fd)

    def _note(self, command: Command) -> None:
        if isinstance(command, Drain):
            self._fleet.draining = True
            for model in self._fleet.models:
                model.waiting.close(_SHUT_DOWN)
            self._must_leave.set()
        else:
            self._commands.put_nowait(command)

    def _make_way(self) -> None:
        """The signal is for this process alone, and the launcher will start another."""
        if not self._fleet.draining:
            self._server.stop_accepting()
        self._must_leave.set()

    async def _leave_when_asked(self) -> None:
        await self._must_leave.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._gate.empty.wait(), self._job.patience.drain_timeout_s)
        for model in self._fleet.models:
            model.waiting.close(_SHUT_DOWN)
        for worker in self._fleet.workers:
            worker.fail_streams(_SHUT_DOWN)
        self._server.should_exit = True

    async def _obey(self) -> None:
        report = self._parent.report
        async with task_group() as tasks:
            members = Membership(self._fleet, self._job, tasks, lambda name: report(Linked(name)))
            while True:
                match await self._commands.get():
                    case ServeModel() as plan:
                        try:
                            await members.serve_model(plan)
                        except DynError as error:
                            report(Loaded(Failure.of(error)))
                        else:
                            report(Loaded())
                    case DropModel(name):
                        await members.drop_model(name)
                    case PutFirst(name):
                        members.put_first(name)
                    case WorkerUpdate() as update:
                        await members.update_worker(update)
                    case Accept():
                        await members.all_linked(_LINKING_S)
                        self._informed.set()
