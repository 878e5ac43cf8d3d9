"""Keeps a frontend's fleet as it is told: models with their preprocessors, workers with links."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random

from dyn_cli.frontend.fleet import Fleet, ServedModel
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.preprocessing import Helpers, InProcess, Preprocessing
from dyn_cli.frontend.waiting import WaitingRoom
from dyn_cli.frontend.worker_link import WorkerLink
from dyn_cli.link.control import ServeModel, WorkerUpdate
from dyn_cli.process.memory import settle_memory
from dyn_cli.processing.tokenizing.quick import QuickPreprocessor
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import Router

_LAST_QUESTIONS_S = 120  # for helpers that have been replaced


class Membership:
    def __init__(
        self,
        fleet: Fleet,
        job: FrontendJob,
        tasks: asyncio.TaskGroup,
        on_linked: Callable[[str], None],
    ) -> None:
        self._fleet = fleet
        self._job = job
        self._tasks = tasks
        self._on_linked = on_linked
        self._links: dict[str, asyncio.Task[None]] = {}
        self._helpers: dict[Preprocessing, asyncio.Task[None]] = {}
        self._news = asyncio.Event()

    async def serve_model(self, plan: ServeModel) -> None:
        """If it raises, nothing has changed."""
        preprocessing = await self._preprocessing(plan)
        if model := self._model(plan.card.name):
            self._dismiss(model.preprocessing)
            model.plan, model.preprocessing = plan, preprocessing
        else:
            router, patience = Router(POLICIES[self._job.router], Random()), self._job.patience
            waiting = WaitingRoom(patience.wait_timeout_s)
            self._fleet.models.append(ServedModel(plan, preprocessing, router, patience, waiting))
        settle_memory()

    def drop_model(self, name: str) -> None:
        """Its workers have been removed."""
        if model := self._model(name):
            self._fleet.models.remove(model)
            self._dismiss(model.preprocessing)

    async def update_worker(self, update: WorkerUpdate) -> None:
        if (model := self._model(update.model)) is None:
            return
        if old_link := self._links.pop(update.id, None):
            old_link.cancel()
            await asyncio.wait([old_link])
        if update.state == "removed":
            model.workers.pop(update.id, None)
            model.reconsider()
            return
        if update.id not in model.workers:
            on_ready = partial(self._welcome, model, update.id)
            model.workers[update.id] = WorkerLink(update.id, model.card, model.router, on_ready)
        worker = model.workers[update.id]
        worker.pool, worker.restarts, worker.engine = update.pool, update.restarts, update.engine
        if update.state == "listening":
            maintaining = worker.maintain(update.address, self._job.patience.stall_timeout_s)
            self._links[update.id] = self._tasks.create_task(maintaining)
        else:
            worker.state, worker.pid = update.state, None
            model.reconsider()

    async def all_linked(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while any(w.state != "ready" for w in self._fleet.workers if w.id in self._links):
                    self._news.clear()
                    await self._news.wait()

    def _model(self, name: str) -> ServedModel | None:
        return next((model for model in self._fleet.models if model.card.name == name), None)

    async def _preprocessing(self, plan: ServeModel) -> Preprocessing:
        if plan.helpers is None:
            quick = await asyncio.to_thread(
                QuickPreprocessor, plan.card, self._job.token_cache_size
            )
            speeding_up = self._tasks.create_task(asyncio.to_thread(quick.speed_up))
            speeding_up.add_done_callback(lambda _: settle_memory())
            return InProcess(quick)
        helpers = Helpers(plan.helpers)
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        running = self._tasks.create_task(helpers.run(started))
        await started
        self._helpers[helpers] = running
        return helpers

    def _dismiss(self, preprocessing: Preprocessing) -> None:
        if running := self._helpers.pop(preprocessing, None):
            asyncio.get_running_loop().call_later(_LAST_QUESTIONS_S, running.cancel)

    def _welcome(self, model: ServedModel, worker_id: str) -> None:
        self._on_linked(worker_id)
        self._news.set()
        model.reconsider()
