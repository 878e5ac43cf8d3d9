"""Keeps a frontend's fleet as it is told: models with their preprocessors, workers with links."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random

from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.models.preprocessing import Helpers, InProcess, Preprocessing
from dyn_cli.frontend.models.registry import ModelRegistry, ServedModel
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.frontend.serving.poison import PoisonRequestDetector
from dyn_cli.frontend.serving.waiting import WaitingRoom
from dyn_cli.ipc.control import ModelSpec, WorkerUpdate
from dyn_cli.ipc.transport import connect
from dyn_cli.process.tuning import freeze_startup_memory
from dyn_cli.processing.caching_preprocessor import CachingPreprocessor
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter

_LAST_QUESTIONS_S = 120  # for helpers that have been replaced


@dataclass(frozen=True, slots=True)
class _Upkeep:
    """The task that keeps up the link to one life of a worker."""

    task: asyncio.Task[None]
    update: WorkerUpdate

    def covers(self, update: WorkerUpdate) -> bool:
        is_same = (update.address, update.restarts) == (self.update.address, self.update.restarts)
        return is_same and not self.task.done()


class ModelManager:
    def __init__(
        self,
        fleet: ModelRegistry,
        job: FrontendJob,
        tasks: asyncio.TaskGroup,
        on_linked: Callable[[str], None],
    ) -> None:
        self._fleet = fleet
        self._job = job
        self._tasks = tasks
        self._on_linked = on_linked
        self._links: dict[str, _Upkeep] = {}
        self._helpers: dict[Preprocessing, asyncio.Task[None]] = {}
        self._news = asyncio.Event()

    async def serve_model(self, plan: ModelSpec) -> None:
        """If it raises, nothing has changed."""
        preprocessing = await self._preprocessing(plan)
        if model := self._model(plan.card.name):
            self._dismiss(model.preprocessing)
            model.plan, model.preprocessing = plan, preprocessing
        else:
            router, fault_tolerance = (
                KvRouter(POLICIES[self._job.router], Random()),
                self._job.fault_tolerance,
            )
            waiting = WaitingRoom(fault_tolerance.wait_timeout_s)
            suspects = PoisonRequestDetector(fault_tolerance.max_tries, on_vacancy=waiting.call_all)
            model = ServedModel(plan, preprocessing, router, fault_tolerance, waiting, suspects)
            self._fleet.models.append(model)
        freeze_startup_memory()

    async def drop_model(self, name: str) -> None:
        if model := self._model(name):
            for worker in list(model.workers):
                await self._unlink(worker)
                self._remove(model, worker)
            self._fleet.models.remove(model)
            self._dismiss(model.preprocessing)

    def put_first(self, name: str) -> None:
        self._fleet.models.sort(key=lambda model: model.card.name != name)

    async def update_worker(self, update: WorkerUpdate) -> None:
        if (model := self._model(update.model)) is None:
            return
        if (known := model.workers.get(update.id)) and (link := self._links.get(update.id)):
            if update.state == "unlisted":
                known.is_listed = False
                self._tasks.create_task(self._remove_after(link, model, known))
                return
            if update.state == "listening" and link.covers(update):
                known.is_listed = True  # etcd has only heard of it again
                if known.state == "ready":
                    self._on_linked(known.id)
                return
        await self._unlink(update.id)
        if update.state == "removed" or update.state == "unlisted":
            self._remove(model, update.id)
            return
        if update.id not in model.workers:
            on_ready = partial(self._welcome, model, update.id)
            model.workers[update.id] = WorkerClient(update.id, model.card, model.router, on_ready)
            model.is_abandoned = False
        worker = model.workers[update.id]
        worker.pool, worker.restarts, worker.engine = update.pool, update.restarts, update.engine
        if update.state == "listening":
            worker.is_listed = True
            open_link = partial(connect, update.address, self._job.links)
            maintaining = worker.maintain(open_link, self._job.fault_tolerance.stall_timeout_s)
            self._links[update.id] = _Upkeep(self._tasks.create_task(maintaining), update)
        else:
            worker.state, worker.pid = update.state, None
            model.reconsider()

    async def all_linked(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while any(w.state != "ready" for w in self._fleet.workers if w.id in self._links):
                    self._news.clear()
                    await self._news.wait()

    async def _unlink(self, worker_id: str) -> None:
        if link := self._links.pop(worker_id, None):
            link.task.cancel()
            await asyncio.wait([link.task])

    async def _remove_after(self, link: _Upkeep, model: ServedModel, worker: WorkerClient) -> None:
        """A model's last worker is kept for a while, so that requests wait for a successor."""
        await asyncio.wait([link.task])
        if self._links.get(worker.id) is link:
            worker.state, worker.pid = "dead", None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._job.fault_tolerance.wait_timeout_s):
                while model.able_workers == [worker] and not worker.is_listed:
                    self._news.clear()
                    await self._news.wait()
        if self._links.get(worker.id) is link:
            self._remove(model, worker.id)

    def _remove(self, model: ServedModel, worker_id: str) -> None:
        model.workers.pop(worker_id, None)
        self._links.pop(worker_id, None)
        model.is_abandoned = not model.workers
        model.reconsider()

    def _model(self, name: str) -> ServedModel | None:
        return next((model for model in self._fleet.models if model.card.name == name), None)

    async def _preprocessing(self, plan: ModelSpec) -> Preprocessing:
        if plan.helpers is None:
            quick = await asyncio.to_thread(
                CachingPreprocessor, plan.card, self._job.token_cache_size
            )
            self._tasks.create_task(_speed_up(quick))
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


async def _speed_up(quick: CachingPreprocessor) -> None:
    """On a thread that then ends, since fastokens keeps 8 MiB for each thread that has used it."""
    thread = ThreadPoolExecutor(1)
    await asyncio.wrap_future(thread.submit(quick.speed_up))
    await asyncio.to_thread(thread.shutdown)
    freeze_startup_memory()
