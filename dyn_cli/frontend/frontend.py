"""The frontend's life: follow the launcher's commands, serve, drain."""

import asyncio
import signal
from contextlib import suppress
from random import Random

from dyn_cli.core.tasks import race, task_group, together
from dyn_cli.frontend.app import build_app
from dyn_cli.frontend.fleet import Fleet, ServedModel
from dyn_cli.frontend.http.gate import Gate
from dyn_cli.frontend.http.server import HttpServer
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.metrics import Metrics
from dyn_cli.frontend.preprocessing import Helpers, InProcess, Preprocessing
from dyn_cli.frontend.worker_link import WorkerLink
from dyn_cli.link.control import Command, Linked, Ready, ServeModel, WorkerUpdate
from dyn_cli.link.parent import Parent
from dyn_cli.processing.preprocessor import default_preprocessor
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import Router


class Frontend:
    def __init__(self, job: FrontendJob, parent: Parent) -> None:
        self._job = job
        self._parent = parent
        self._fleet = Fleet()
        metrics = Metrics(self._fleet)
        self._gate = Gate(job.http.api_keys, metrics.count_request)
        self._server = HttpServer(build_app(job, self._fleet, metrics, self._gate), job.http)
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._links: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        serving = together(self._server.serve_on(self._job.listener_fd), self._stop_when_asked())
        await race(serving, self._obey())

    async def _stop_when_asked(self) -> None:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        await race(terminated.wait(), self._parent.drain_requested(self._commands.put_nowait))
        self._fleet.draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._gate.empty.wait(), self._job.drain_timeout_s)
        for worker in self._fleet.workers:
            worker.fail_streams("The server shut down before this answer was complete.")
        self._server.should_exit = True

    async def _obey(self) -> None:
        async with task_group() as tasks:
            while True:
                match await self._commands.get():
                    case ServeModel() as plan:
                        await self._add_model(plan, tasks)
                    case WorkerUpdate() as update:
                        await self._update_worker(update, tasks)

    async def _add_model(self, plan: ServeModel, tasks: asyncio.TaskGroup) -> None:
        preprocessing: Preprocessing
        if plan.helpers:
            preprocessing, started = Helpers(plan.helpers), asyncio.Event()
            tasks.create_task(preprocessing.run(started))
            await started.wait()
        else:
            preprocessing = InProcess(await asyncio.to_thread(default_preprocessor, plan.card))
        router = Router(POLICIES[self._job.router], Random())
        self._fleet.models.append(ServedModel(plan, preprocessing, router))
        self._parent.report(Ready())

    async def _update_worker(self, update: WorkerUpdate, tasks: asyncio.TaskGroup) -> None:
        model = next(model for model in self._fleet.models if model.card.name == update.model)
        if old_link := self._links.pop(update.id, None):
            old_link.cancel()
            await asyncio.wait([old_link])
        if update.id not in model.workers:
            model.workers[update.id] = WorkerLink(update.id, model.card, model.router)
        worker = model.workers[update.id]
        worker.restarts = update.restarts
        if update.state == "listening":
            self._links[update.id] = tasks.create_task(
                worker.maintain(
                    update.address,
                    self._job.stall_timeout_s,
                    lambda: self._parent.report(Linked(update.id)),
                )
            )
        else:
            worker.state = update.state
