"""A frontend's life cycle: apply the launcher's commands, serve HTTP, and drain at shutdown."""

import asyncio
from contextlib import aclosing, suppress
from pathlib import Path

from dyn_cli.core.errors import DynError, ErrorInfo
from dyn_cli.core.tasks import task_group, wait_all, wait_first
from dyn_cli.frontend.app import build_app
from dyn_cli.frontend.http.middleware import RequestMiddleware
from dyn_cli.frontend.http.server import HttpServer
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.load import watch_load
from dyn_cli.frontend.models.manager import ModelManager
from dyn_cli.frontend.models.registry import ModelRegistry
from dyn_cli.frontend.monitoring.metrics import RequestMetrics
from dyn_cli.frontend.monitoring.observer import RequestMonitor
from dyn_cli.frontend.monitoring.status import StatusCollector
from dyn_cli.frontend.monitoring.trace_recorder import TraceRecorder
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.service import GenerationService
from dyn_cli.ipc.control import (
    ControlCommand,
    Drain,
    DropModel,
    FrontendAdded,
    ModelLoaded,
    ModelOnDemand,
    ModelSpec,
    PauseModel,
    SetDefaultModel,
    StartAccepting,
    WorkerLinked,
    WorkerUpdate,
    WorkerWanted,
)
from dyn_cli.ipc.parent import ParentConnection
from dyn_cli.ipc.response_store import ResponseStoreClient
from dyn_cli.ipc.snapshots import serve_snapshots

_LINK_TIMEOUT_S = 1  # how long a new frontend waits for its links before it accepts connections
_SHUTDOWN_MESSAGE = "The server shut down before this response was complete."


class Frontend:
    """Puts the frontend's layers together, and runs them until the process has drained."""

    def __init__(self, job: FrontendJob, parent: ParentConnection) -> None:
        self._job = job
        self._parent = parent
        self._registry = ModelRegistry()
        trace = job.api.record_trace
        self._recorder = TraceRecorder(Path(trace), job.trace_salt) if trace else None
        metrics = RequestMetrics(self._record_if_default_model if trace else None)
        self._service = GenerationService(
            self._registry,
            job.limits,
            job.fault_tolerance,
            job.api.max_tokenize_tokens,
            job.autoscaling,
            job.min_split_tokens,
            observer=metrics,
            request_worker=lambda: parent.report(WorkerWanted()),
        )
        self._siblings = list(job.siblings)
        self._status = StatusCollector(
            self._service, metrics, job.router, job.label, self._siblings
        )
        monitor = RequestMonitor(metrics, job.api.log_requests, job.tracing)
        self._middleware = RequestMiddleware(job.http, monitor)
        self._response_store = ResponseStoreClient(job.response_store)
        app = build_app(job, self._service, self._response_store, self._status, self._middleware)
        self._server = HttpServer(app, job.http, job.limits)
        self._commands: asyncio.Queue[ControlCommand] = asyncio.Queue()
        self._may_accept = asyncio.Event()
        self._must_exit = asyncio.Event()

    async def run(self) -> None:
        async with (
            serve_snapshots(self._job.address, self._status.take_snapshot),
            aclosing(self._response_store),
        ):
            serving = wait_all(self._serve_http(), self._drain_when_asked())
            await wait_first(
                serving,
                self._parent.receive_commands(self._on_command),
                self._apply_commands(),
                watch_load(self._merge_outputs_if_busy),
                self._service.sample_demand_forever(),
                *([self._recorder.write_forever(self._service)] if self._recorder else ()),
            )

    def drain_for_restart(self) -> None:
        """Drain only this frontend, and leave new connections to the one that replaces it."""
        if not self._registry.is_draining:
            self._server.stop_accepting()
        self._must_exit.set()

    def _record_if_default_model(self, generation: Generation) -> None:
        if self._recorder and [generation.model] == self._registry.models[:1]:
            self._recorder.record(generation)

    def _merge_outputs_if_busy(self, is_busy: bool) -> None:
        for worker in self._registry.workers:
            worker.merge_outputs(self._job.api.max_output_delay_s if is_busy else 0)

    async def _serve_http(self) -> None:
        # After a restart, connections wait at the socket until this frontend knows the models and
        # workers. Accepting them sooner would only reject them.
        await wait_first(self._may_accept.wait(), self._must_exit.wait())
        await self._server.serve_on(self._job.listener_fd)

    def _on_command(self, command: ControlCommand) -> None:
        """Begin a drain at once, and queue any other command, since those can take seconds."""
        if isinstance(command, Drain):
            self._registry.is_draining = True
            self._service.stop_waiting(_SHUTDOWN_MESSAGE)
            self._must_exit.set()
        else:
            self._commands.put_nowait(command)

    async def _drain_when_asked(self) -> None:
        await self._must_exit.wait()
        with suppress(TimeoutError):
            timeout_s = self._job.fault_tolerance.drain_timeout_s
            await asyncio.wait_for(self._middleware.idle.wait(), timeout_s)
        self._service.fail_all(_SHUTDOWN_MESSAGE)
        self._server.should_exit = True

    async def _apply_commands(self) -> None:
        report = self._parent.report
        async with task_group() as tasks:
            manager = ModelManager(
                self._registry,
                self._job,
                tasks,
                listener=self._service,
                on_linked=lambda worker_id: report(WorkerLinked(worker_id)),
            )
            while True:
                match await self._commands.get():
                    case ModelSpec() as spec:
                        try:
                            await manager.load_model(spec)
                        except DynError as error:
                            report(ModelLoaded(ErrorInfo.from_error(error)))
                        else:
                            report(ModelLoaded())
                    case DropModel(name):
                        await manager.drop_model(name)
                    case SetDefaultModel(name):
                        manager.set_default_model(name)
                    case WorkerUpdate() as update:
                        await manager.update_worker(update)
                    case ModelOnDemand() as command:
                        manager.set_on_demand(command)
                    case PauseModel() as command:
                        manager.set_paused(command)
                    case FrontendAdded(address) if address not in self._siblings:
                        self._siblings.append(address)
                        self._server.shed_connections(1 / (1 + len(self._siblings)))
                    case StartAccepting():
                        await manager.wait_for_links(_LINK_TIMEOUT_S)
                        self._may_accept.set()
