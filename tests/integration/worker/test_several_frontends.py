"""Two frontends' links to one worker, all in this process."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from random import Random
from unittest.mock import Mock

from dyn_cli.backends.sim import BACKEND
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.request import Request, Sampling
from dyn_cli.core.routing import RouteTarget, TargetLoad
from dyn_cli.core.tasks import TaskSet
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.ipc.transport import connect
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter
from dyn_cli.worker.logprobs import LazyTokenBytes
from dyn_cli.worker.runner import RequestRunner
from dyn_cli.worker.server import LinkServer
from dyn_cli.worker.speculation import SpeculationTally
from dyn_cli.worker.structured_output.grammar_cache import GrammarCache
from dyn_cli.worker.structured_output.manager import StructuredOutputManager

RANK, PROMPT = RouteTarget("w", 1), list(range(100, 200))
REQUEST = Request(
    id="r", token_ids=PROMPT, sampling=Sampling(max_tokens=8000, ignore_eos=True), dp_rank=1
)


@asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@asynccontextmanager
async def worker(card, address, *flags):
    engine = BACKEND.start(EngineLaunch(["-dp", "2", *flags], card, Path(), lambda _: None))
    postprocessor, spellings = default_postprocessor(card), LazyTokenBytes(card)
    shaper = StructuredOutputManager(
        card, postprocessor, spellings, GrammarCache(card, engine.info, 10, TaskSet())
    )
    pipeline = RequestRunner(engine, postprocessor, shaper, spellings, SpeculationTally(logs=False))
    server = LinkServer("w", pipeline, engine.info, Mock(card=card))
    async with (
        server.listening(address),
        running(server.run(stall_timeout_s=0.1, progress_timeout_s=60)),
    ):
        yield


@asynccontextmanager
async def frontend(card, address):
    router = KvRouter(POLICIES["kv"], Random(0))
    link = WorkerClient("w", card, router, lambda: None)
    async with running(link.maintain(partial(connect, address, None), 60)):
        await until(lambda: link.state == "ready")
        yield link, router


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def cached_tokens(router):
    return router.choose([RANK], PROMPT).cached_tokens


async def test_a_late_frontend_learns_the_cache_and_the_others_load(card):
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/link"
        async with worker(card, address), frontend(card, address) as (link, first):
            stream = link.open(Mock(), REQUEST, 100)
            await until(lambda: cached_tokens(first) == 96)
            async with frontend(card, address) as (_, late):
                assert cached_tokens(late) == 96
                await until(lambda: late.get_stats(RANK).others == TargetLoad(1, 0, 100))
                assert first.get_stats(RANK).others == TargetLoad()
                link.close(stream, finished=False)
                await until(lambda: late.get_stats(RANK).others == TargetLoad())


async def test_a_worker_that_restarts_at_its_address_is_empty_and_has_its_new_block_size(card):
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/link"
        first_life = worker(card, address)
        await first_life.__aenter__()
        async with frontend(card, address) as (link, router):
            link.open(Mock(), REQUEST, 100)
            await until(lambda: cached_tokens(router))
            await first_life.__aexit__(None, None, None)
            async with worker(card, address, "--block-size", "72"):
                await until(lambda: link.state == "ready" and link.engine.block_size == 72)
                assert cached_tokens(router) == 0
                link.open(Mock(), REQUEST, 100)
                await until(lambda: cached_tokens(router) == 72)
