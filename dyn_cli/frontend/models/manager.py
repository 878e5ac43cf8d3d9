"""Applies the launcher's commands to the registry: loads models, and connects to their workers."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Protocol

from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.models.preprocessing import (
    AsyncPreprocessor,
    HelperPoolPreprocessor,
    InProcessPreprocessor,
)
from dyn_cli.frontend.models.registry import ModelRegistry, ServedModel
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.ipc.control import ModelOnDemand, ModelSpec, PauseModel, WorkerUpdate
from dyn_cli.ipc.transport import connect
from dyn_cli.process.tuning import freeze_startup_memory
from dyn_cli.processing.caching_preprocessor import CachingPreprocessor
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter

_HELPER_GRACE_S = 120  # how long replaced helpers keep running, to finish their queued calls


class ModelListener(Protocol):
    """The serving layer, which the manager tells about changes to the registry."""

    def on_model_added(self, model: ServedModel) -> None: ...

    def on_model_removed(self, model: ServedModel) -> None: ...

    def on_workers_changed(self, model: ServedModel) -> None:
        """Handle a worker of `model` becoming ready, going down or being removed."""


@dataclass(frozen=True, slots=True)
class _LinkTask:
    """The task that keeps the link to one worker process up, and the update that started it."""

    task: asyncio.Task[None]
    update: WorkerUpdate

    def is_running_for(self, update: WorkerUpdate, worker: WorkerClient) -> bool:
        is_same = (update.address, update.restarts) == (self.update.address, self.update.restarts)
        return is_same and not (self.task.done() or worker.is_drained)


class ModelManager:
    """Adds models and workers to the registry, removes them, and owns their background tasks."""

    def __init__(
        self,
        registry: ModelRegistry,
        job: FrontendJob,
        tasks: asyncio.TaskGroup,
        listener: ModelListener,
        on_linked: Callable[[str], None],
    ) -> None:
        self._registry = registry
        self._job = job
        self._tasks = tasks
        self._listener = listener
        self._on_linked = on_linked
        self._links: dict[str, _LinkTask] = {}
        self._helper_tasks: dict[AsyncPreprocessor, asyncio.Task[None]] = {}
        self._worker_ready = asyncio.Condition()

    async def load_model(self, spec: ModelSpec) -> None:
        """Add a model, or replace its spec and preprocessor. An error leaves it as it was."""
        preprocessor = await self._start_preprocessor(spec)
        model = self._get_model(spec.card.name)
        if model:
            self._retire_preprocessor(model.preprocessor)
            model.spec, model.preprocessor = spec, preprocessor
        else:
            model = ServedModel(spec, preprocessor, KvRouter(POLICIES[self._job.router], Random()))
            self._registry.models.append(model)
            self._listener.on_model_added(model)
        _freeze_live_objects()

    async def drop_model(self, name: str) -> None:
        model = self._get_model(name)
        if model is None:
            return
        for worker_id in list(model.workers):
            await self._disconnect(worker_id)
            self._remove_worker(model, worker_id)
        self._registry.models.remove(model)
        self._listener.on_model_removed(model)
        self._retire_preprocessor(model.preprocessor)

    def set_on_demand(self, command: ModelOnDemand) -> None:
        model = self._get_model(command.name)
        if model:
            model.on_demand = command if command.engine else None
            self._listener.on_workers_changed(model)

    def set_paused(self, command: PauseModel) -> None:
        model = self._get_model(command.name)
        if model and command.is_paused:
            model.resumed = model.resumed or asyncio.Event()
        elif model and model.resumed:
            model.resumed.set()
            model.resumed = None

    def set_default_model(self, name: str) -> None:
        self._registry.models.sort(key=lambda model: model.card.name != name)

    async def update_worker(self, update: WorkerUpdate) -> None:
        """Add, reconnect, mark as down or remove the worker that `update` describes."""
        model = self._get_model(update.model)
        if model is None:
            return
        if self._update_without_reconnecting(model, update):
            return
        await self._disconnect(update.id)
        if update.state == "removed" or update.state == "unlisted":
            self._remove_worker(model, update.id)
            return
        if update.id not in model.workers:
            on_ready = partial(self._on_worker_ready, model, update.id)
            model.workers[update.id] = WorkerClient(
                update.id, model.card, model.router, on_ready, model.discard_roster
            )
        worker = model.workers[update.id]
        worker.pool, worker.restarts, worker.engine = update.pool, update.restarts, update.engine
        worker.was_killed, worker.startup_s = update.was_killed, update.startup_s
        worker.role = update.role
        if update.role != "prefill":
            model.has_lost_workers = False
        if update.state == "listening":
            worker.is_listed = True
            open_link = partial(connect, update.address, self._job.links)
            running = worker.run(open_link, self._job.fault_tolerance.stall_timeout_s)
            self._links[update.id] = _LinkTask(self._tasks.create_task(running), update)
        else:
            worker.state, worker.pid = update.state, None
            self._listener.on_workers_changed(model)

    async def wait_for_links(self, timeout_s: float) -> None:
        """Wait until every listening worker is connected, or until the timeout."""

        def are_all_ready() -> bool:
            return all(w.state == "ready" for w in self._registry.workers if w.id in self._links)

        await self._wait_for(are_all_ready, timeout_s)

    def _update_without_reconnecting(self, model: ServedModel, update: WorkerUpdate) -> bool:
        """Apply `update` and return True, if it leaves the worker's current link open."""
        worker, link = model.workers.get(update.id), self._links.get(update.id)
        if not (worker and link):
            return False
        if update.state == "unlisted":
            worker.is_listed = False
            self._tasks.create_task(self._remove_when_disconnected(model, worker, link))
            return True
        if update.state == "listening" and link.is_running_for(update, worker):
            worker.is_listed = True  # the same process has registered in etcd again
            if worker.state == "ready":
                worker.engine = update.engine or worker.engine  # Its adapters may have changed.
                self._listener.on_workers_changed(model)
                self._on_linked(worker.id)
            return True
        return False

    async def _disconnect(self, worker_id: str) -> None:
        link = self._links.pop(worker_id, None)
        if link:
            link.task.cancel()
            await asyncio.wait([link.task])

    async def _remove_when_disconnected(
        self, model: ServedModel, worker: WorkerClient, link: _LinkTask
    ) -> None:
        """Remove an unlisted worker once its link is down.

        A model's last worker stays for `--dyn-wait-timeout`, so requests wait for a replacement.
        """
        await asyncio.wait([link.task])
        if worker.is_listed:  # it has registered again, so etcd will report what became of it
            return
        if self._links.get(worker.id) is link:
            worker.state, worker.pid = "dead", None
        await self._wait_for(
            lambda: worker.is_listed or model.roster.usable != [worker],
            self._job.fault_tolerance.wait_timeout_s,
        )
        if self._links.get(worker.id) is link:
            self._remove_worker(model, worker.id)

    def _remove_worker(self, model: ServedModel, worker_id: str) -> None:
        model.workers.pop(worker_id, None)
        model.discard_roster()
        self._links.pop(worker_id, None)
        model.has_lost_workers = not model.roster.generating
        self._listener.on_workers_changed(model)

    async def _on_worker_ready(self, model: ServedModel, worker_id: str) -> None:
        self._on_linked(worker_id)
        self._listener.on_workers_changed(model)
        async with self._worker_ready:
            self._worker_ready.notify_all()

    async def _wait_for(self, predicate: Callable[[], bool], timeout_s: float) -> None:
        """Check `predicate` whenever a worker becomes ready, until it holds or time runs out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), self._worker_ready:
                await self._worker_ready.wait_for(predicate)

    def _get_model(self, name: str) -> ServedModel | None:
        return next((model for model in self._registry.models if model.card.name == name), None)

    async def _start_preprocessor(self, spec: ModelSpec) -> AsyncPreprocessor:
        if spec.helpers is None:
            cache_size = self._job.token_cache_size
            preprocessor = await asyncio.to_thread(CachingPreprocessor, spec.card, cache_size)
            self._tasks.create_task(_warm_up_on_thread(preprocessor))
            return InProcessPreprocessor(preprocessor)
        pool = HelperPoolPreprocessor(spec.helpers, self._job.fault_tolerance.stall_timeout_s)
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        task = self._tasks.create_task(pool.run(started))
        await started
        self._helper_tasks[pool] = task
        return pool

    def _retire_preprocessor(self, preprocessor: AsyncPreprocessor) -> None:
        task = self._helper_tasks.pop(preprocessor, None)
        if task:
            asyncio.get_running_loop().call_later(_HELPER_GRACE_S, task.cancel)


async def _warm_up_on_thread(preprocessor: CachingPreprocessor) -> None:
    """Warm up on a thread that then ends: fastokens keeps 8 MiB for each thread that used it."""
    thread = ThreadPoolExecutor(1)
    await asyncio.wrap_future(thread.submit(preprocessor.warm_up))
    await asyncio.to_thread(thread.shutdown)
    _freeze_live_objects()


def _freeze_live_objects() -> None:
    """Collect garbage before freezing, because frozen garbage is never freed.

    Jinja's tracebacks are reference cycles. Those from probing a chat template refer to the new
    preprocessor, and would keep it in memory after a reload has replaced it.
    """
    gc.collect()
    freeze_startup_memory()
