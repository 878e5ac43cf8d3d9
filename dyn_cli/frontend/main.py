"""The frontend's life: follow the launcher's commands, serve, drain."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

from dyn_cli.core.errors import DynError, ErrorInfo
from dyn_cli.core.tasks import task_group, wait_all, wait_first
from dyn_cli.frontend.app import build_app
from dyn_cli.frontend.http.middleware import Gate
from dyn_cli.frontend.http.server import HttpServer
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.models.manager import ModelManager
from dyn_cli.frontend.models.registry import ModelRegistry
from dyn_cli.frontend.monitoring.collector import StatusCollector
from dyn_cli.frontend.monitoring.metrics import RequestMetrics
from dyn_cli.frontend.serving.admission import AdmissionQueue
from dyn_cli.ipc.control import (
    ControlCommand,
    Drain,
    DropModel,
    ModelLoaded,
    ModelSpec,
    SetDefaultModel,
    StartAccepting,
    WorkerLinked,
    WorkerUpdate,
)
from dyn_cli.ipc.parent import ParentConnection
from dyn_cli.ipc.snapshots import serve_snapshots

_LINKING_S = 1
_SHUT_DOWN = "The server shut down before this answer was complete."


class Frontend:
    def __init__(self, job: FrontendJob, parent: ParentConnection) -> None:
        self._job = job
        self._parent = parent
        self._fleet = ModelRegistry(AdmissionQueue(job.limits.max_queue))
        metrics = RequestMetrics()
        name = Path(job.address).name if job.siblings else ""
        self._overview = StatusCollector(self._fleet, metrics, job.router, name, job.siblings)
        self._gate = Gate(job.http.api_keys, metrics.count_request)
        app = build_app(job, self._overview, self._gate)
        self._server = HttpServer(app, job.http, job.limits)
        self._commands: asyncio.Queue[ControlCommand] = asyncio.Queue()
        self._informed = asyncio.Event()
        self._must_leave = asyncio.Event()

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._make_way)
        async with serve_snapshots(self._job.address, self._overview.share):
            serving = wait_all(self._serve(), self._leave_when_asked())
            await wait_first(serving, self._parent.follow(self._note), self._obey())

    async def _serve(self) -> None:
        """After a restart, connections wait until this frontend can do more than refuse them."""
        await wait_first(self._informed.wait(), self._must_leave.wait())
        await self._server.serve_on(self._job.listener_fd)

    def _note(self, command: ControlCommand) -> None:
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
            await asyncio.wait_for(
                self._gate.empty.wait(), self._job.fault_tolerance.drain_timeout_s
            )
        for model in self._fleet.models:
            model.waiting.close(_SHUT_DOWN)
        for worker in self._fleet.workers:
            worker.fail_streams(_SHUT_DOWN)
        self._server.should_exit = True

    async def _obey(self) -> None:
        report = self._parent.report
        async with task_group() as tasks:
            members = ModelManager(
                self._fleet, self._job, tasks, lambda name: report(WorkerLinked(name))
            )
            while True:
                match await self._commands.get():
                    case ModelSpec() as plan:
                        try:
                            await members.serve_model(plan)
                        except DynError as error:
                            report(ModelLoaded(ErrorInfo.of(error)))
                        else:
                            report(ModelLoaded())
                    case DropModel(name):
                        await members.drop_model(name)
                    case SetDefaultModel(name):
                        members.put_first(name)
                    case WorkerUpdate() as update:
                        await members.update_worker(update)
                    case StartAccepting():
                        await members.all_linked(_LINKING_S)
                        self._informed.set()
