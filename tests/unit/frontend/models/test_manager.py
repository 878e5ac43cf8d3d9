"""The launcher's commands, applied to a frontend's registry in this process."""

import asyncio
import gc
import tempfile
import weakref
from contextlib import asynccontextmanager
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.tasks import TaskSet
from dyn_cli.frontend.models.manager import ModelManager
from dyn_cli.frontend.models.registry import ModelRegistry
from dyn_cli.ipc.control import WorkerUpdate
from dyn_cli.processing.postprocessor import default_postprocessor
from tests.support.in_process import build_model_spec, listening_worker, start_engine, until


@pytest.fixture(autouse=True)
def no_automatic_collection(monkeypatch):
    """Stand in for `gc.freeze`, which would affect every later test, by pausing the collector."""
    monkeypatch.setattr("dyn_cli.frontend.models.manager.freeze_startup_memory", Mock())
    gc.disable()
    yield
    gc.enable()


@asynccontextmanager
async def open_manager():
    registry, settings = ModelRegistry(), resolve_settings([], {})
    job = Mock(
        router="kv", token_cache_size=2**14, links=None, fault_tolerance=settings.fault_tolerance
    )
    async with TaskSet() as tasks:
        task_group = Mock(create_task=tasks.start)
        yield ModelManager(registry, job, task_group, Mock(), Mock()), registry


async def test_reloading_a_model_frees_its_old_preprocessor(card):
    async with open_manager() as (manager, registry):
        await manager.load_model(build_model_spec(card))
        old = weakref.ref(registry.models[0].preprocessor._preprocessor)
        await manager.load_model(build_model_spec(card))
        await until(lambda: old() is None, timeout_s=20)


async def test_a_worker_that_is_back_in_etcd_stays_known_after_it_has_drained(card):
    engine, postprocessor = start_engine(card), default_postprocessor(card)
    with tempfile.TemporaryDirectory() as directory:  # pytest's own is too long for a socket
        address = f"{directory}/link"
        listening = WorkerUpdate(
            id="worker-0", model=card.name, pool="default", address=address, state="listening"
        )
        async with (
            listening_worker(card, address, engine, postprocessor) as worker,
            open_manager() as (manager, registry),
        ):
            await manager.load_model(build_model_spec(card))
            await manager.update_worker(listening)
            await manager.wait_for_links(60)
            await manager.update_worker(replace(listening, state="unlisted"))
            await manager.update_worker(listening)

            await worker.drain(60)
            await asyncio.wait([manager._links["worker-0"].task])
            await asyncio.sleep(0)  # lets the task that `unlisted` started react
            # Requests can go on waiting for the worker's replacement.
            assert registry.find(card.name).workers["worker-0"].state == "draining"
