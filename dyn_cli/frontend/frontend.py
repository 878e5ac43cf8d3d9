"""The frontend's life: follow the launcher's commands, serve, drain."""

import asyncio
import signal
from contextlib import suppress
from functools import partial
from random import Random

from dyn_cli.core.tasks import race, task_group, together
from dyn_cli.frontend.app import build_app
from dyn_cli.frontend.fleet import Fleet, ServedModel
from dyn_cli.frontend.http.gate import Gate
from dyn_cli.frontend.http.server import HttpServer
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.metrics import Metrics
from dyn_cli.frontend.preprocessing import Helpers, InProcess, Preprocessing
from dyn_cli.frontend.queue import Queue
from dyn_cli.frontend.waiting import WaitingRoom
from dyn_cli.frontend.worker_link import WorkerLink
from dyn_cli.link.control import Accept, Command, Drain, Linked, Ready, ServeModel, WorkerUpdate
from dyn_cli.link.parent import Parent
from dyn_cli.process.memory import settle_memory
from dyn_cli.processing.tokenizing.quick import QuickPreprocessor
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import Router

_LINKING_S = 1
_SHUT_DOWN = "The server shut down before this answer was complete."


class Frontend:
    def __init__(self, job: FrontendJob, parent: Parent) -> None:
        self._job = job
        self._parent = parent
        self._fleet = Fleet(Queue(job.limits.max_queue))
        metrics = Metrics(self._fleet)
        self._gate = Gate(job.http.api_keys, metrics.count_request)
        app = build_app(job, self._fleet, metrics, self._gate)
        self._server = HttpServer(app, job.http, job.limits)
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._links: dict[str, asyncio.Task[None]] = {}
        self._linked = asyncio.Event()
        self._informed = asyncio.Event()
        self._must_leave = asyncio.Event()

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._make_way)
        serving = together(self._serve(), self._leave_when_asked())
        await race(serving, self._parent.follow(self._note), self._obey())

    async def _serve(self) -> None:
        """After a restart, connections wait until this frontend can do more than refuse them."""
        await race(self._informed.wait(), self._must_leave.wait())
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINKING_S):
                while any(w.state != "ready" for w in self._fleet.workers if w.id in self._links):
                    self._linked.clear()
                    await self._linked.wait()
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
        async with task_group() as tasks:
            while True:
                match await self._commands.get():
                    case ServeModel() as plan:
                        await self._add_model(plan, tasks)
                    case WorkerUpdate() as update:
                        await self._update_worker(update, tasks)
                    case Accept():
                        self._informed.set()

    async def _add_model(self, plan: ServeModel, tasks: asyncio.TaskGroup) -> None:
        preprocessing: Preprocessing
        if plan.helpers:
            preprocessing, started = Helpers(plan.helpers), asyncio.Event()
            tasks.create_task(preprocessing.run(started))
            await started.wait()
        else:
            quick = await asyncio.to_thread(
                QuickPreprocessor, plan.card, self._job.token_cache_size
            )
            speeding_up = tasks.create_task(asyncio.to_thread(quick.speed_up))
            speeding_up.add_done_callback(lambda _: settle_memory())
            preprocessing = InProcess(quick)
        router = Router(POLICIES[self._job.router], Random())
        patience = self._job.patience
        waiting = WaitingRoom(patience.wait_timeout_s)
        self._fleet.models.append(ServedModel(plan, preprocessing, router, patience, waiting))
        settle_memory()
        self._parent.report(Ready())

    async def _update_worker(self, update: WorkerUpdate, tasks: asyncio.TaskGroup) -> None:
        model = next(model for model in self._fleet.models if model.card.name == update.model)
        if old_link := self._links.pop(update.id, None):
            old_link.cancel()
            await asyncio.wait([old_link])
        if update.id not in model.workers:
            on_ready = partial(self._welcome, model, update.id)
            model.workers[update.id] = WorkerLink(update.id, model.card, model.router, on_ready)
        worker = model.workers[update.id]
        worker.restarts, worker.engine = update.restarts, update.engine
        if update.state == "listening":
            maintaining = worker.maintain(update.address, self._job.patience.stall_timeout_s)
            self._links[update.id] = tasks.create_task(maintaining)
        else:
            worker.state, worker.pid = update.state, None
            model.reconsider()

    def _welcome(self, model: ServedModel, worker_id: str) -> None:
        self._parent.report(Linked(worker_id))
        self._linked.set()
        model.reconsider()
