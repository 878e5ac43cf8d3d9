"""Frontends' clients for one worker, all in this process."""

import tempfile
from contextlib import asynccontextmanager
from functools import partial
from random import Random
from unittest.mock import AsyncMock, Mock, patch

import pytest

from dyn_cli.core.packed import pack_tokens
from dyn_cli.core.request import Request, Sampling
from dyn_cli.core.routing import RouteTarget, TargetLoad
from dyn_cli.core.tasks import TaskSet
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.ipc.transport import connect
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter
from tests.support.in_process import listening_worker, start_engine, until

RANK, PROMPT = RouteTarget("worker-0", 1), list(range(100, 200))
REQUEST = Request(
    id="r", token_ids=[], sampling=Sampling(max_tokens=8000, ignore_eos=True), dp_rank=1
)


@pytest.fixture
def address():
    with tempfile.TemporaryDirectory() as directory:  # pytest's own is too long for a socket
        yield f"{directory}/link"


@asynccontextmanager
async def running_worker(card, address, *flags):
    engine, postprocessor = start_engine(card, "-dp", 2, *flags), default_postprocessor(card)
    async with listening_worker(card, address, engine, postprocessor) as server, TaskSet() as tasks:
        tasks.start(server.run(stall_timeout_s=0.1, progress_timeout_s=60))
        yield


@asynccontextmanager
async def connected_client(card, address):
    router = KvRouter(POLICIES["kv"], Random(0))
    client = WorkerClient("worker-0", card, router, AsyncMock())
    async with TaskSet() as tasks:
        tasks.start(client.run(partial(connect, address, None), 60))
        await until(lambda: client.state == "ready")
        yield client, router


def count_cached_tokens(router):
    return router.choose([RANK], PROMPT).cached_tokens


async def test_a_late_frontend_learns_the_cache_and_the_other_frontends_load(card, address):
    async with running_worker(card, address), connected_client(card, address) as (client, first):
        stream_id = client.open_stream(Mock())
        client.send_request(stream_id, REQUEST, pack_tokens(PROMPT), 100)
        await until(lambda: count_cached_tokens(first) == 96)
        async with connected_client(card, address) as (_, late):
            assert count_cached_tokens(late) == 96
            await until(lambda: late.get_stats(RANK).other_load == TargetLoad(1, 0, 100))
            assert first.get_stats(RANK).other_load == TargetLoad()
            client.close_stream(stream_id, finished=False)
            await until(lambda: late.get_stats(RANK).other_load == TargetLoad())


async def test_a_restarted_worker_has_an_empty_cache_and_its_new_block_size(card, address):
    first_process = running_worker(card, address)
    await first_process.__aenter__()
    async with connected_client(card, address) as (client, router):
        client.send_request(client.open_stream(Mock()), REQUEST, pack_tokens(PROMPT), 100)
        await until(lambda: count_cached_tokens(router))
        await first_process.__aexit__(None, None, None)
        async with running_worker(card, address, "--block-size", 72):
            await until(lambda: client.state == "ready" and client.engine.block_size == 72)
            assert count_cached_tokens(router) == 0
            client.send_request(client.open_stream(Mock()), REQUEST, pack_tokens(PROMPT), 100)
            await until(lambda: count_cached_tokens(router) == 72)


async def test_a_worker_of_an_older_release_gets_only_what_it_understands(card, address):
    with patch("dyn_cli.worker.server.get_args", return_value=()):
        async with running_worker(card, address), connected_client(card, address) as (client, _):
            with patch.object(client._link, "send") as send:
                client.merge_outputs(0.03)
                client.send_request(client.open_stream(Mock()), REQUEST, pack_tokens(PROMPT), 100)
    ((message,), _), *others = send.call_args_list
    assert (message.request.token_ids, message.packed_prompt, others) == (PROMPT, b"", [])
