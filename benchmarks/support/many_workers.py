"""Runs many `sim` workers in one process, each with its own TCP link and its own entry in etcd.

    python -m benchmarks.support.many_workers COUNT ARGUMENTS_OF_DYN_WORKER

A process for each of 1,000 workers would need 60 GiB. Here each is one rank of a shared engine.
"""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack

import uvloop
from msgspec.structs import replace

from dyn_cli.backends.batching.engine import BatchingEngine
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.engine import PublishEvents, RankLoad
from dyn_cli.core.request import EngineOutput, Request
from dyn_cli.core.tasks import wait_all
from dyn_cli.etcd.client import EtcdClient
from dyn_cli.etcd.registrations import RegistrationPublisher
from dyn_cli.ipc.control import WorkerUpdate
from dyn_cli.launcher.discovery.publisher import EtcdPublisher
from dyn_cli.process.tuning import freeze_startup_memory, raise_open_file_limit
from dyn_cli.processing.postprocessor import default_postprocessor
from tests.support.in_process import build_link_server, build_model_spec, start_engine
from tests.support.models import model_dir, read_card

BLOCKS_PER_WORKER = 1024


class SingleRank:
    """One data-parallel rank of an engine, as an `Engine` of its own."""

    publish: PublishEvents

    def __init__(self, engine: BatchingEngine, dp_rank: int) -> None:
        self.info = replace(engine.info, dp_size=1)
        self._engine = engine
        self._dp_rank = dp_rank
        self.close = engine.close

    def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        return self._engine.generate(replace(request, dp_rank=self._dp_rank))

    async def run(self, publish: PublishEvents) -> None:
        self.publish = publish
        await asyncio.Future()

    def load(self) -> list[RankLoad]:
        return [RankLoad()]


async def serve_workers(count: int, arguments: list[str]) -> None:
    cluster = resolve_settings(arguments, os.environ, "worker").cluster
    card = read_card(model_dir())
    engine = start_engine(
        card, "--step-ms", 0, "--num-blocks", BLOCKS_PER_WORKER, "--data-parallel-size", count
    )
    ranks = [SingleRank(engine, dp_rank) for dp_rank in range(count)]
    registrations = RegistrationPublisher(EtcdClient(cluster.etcd), print)
    directory, postprocessor = EtcdPublisher(registrations), default_postprocessor(card)
    await directory.register_model(build_model_spec(card))
    async with AsyncExitStack() as stack:
        runs = []
        for number, rank in enumerate(ranks):
            name = f"worker-{number}"
            server = build_link_server(name, card, rank, postprocessor)
            address = await stack.enter_async_context(server.listen(cluster.links))
            place = {"id": name, "model": card.name, "pool": "default", "address": address}
            directory.announce(WorkerUpdate(**place, state="listening", engine=rank.info))
            runs.append(server.run(stall_timeout_s=60, progress_timeout_s=600))
        freeze_startup_memory()
        publishing = engine.run(lambda dp_rank, events: ranks[dp_rank].publish(0, events))
        await wait_all(*runs, publishing, registrations.run())


if __name__ == "__main__":
    raise_open_file_limit()
    uvloop.run(serve_workers(int(sys.argv[1]), sys.argv[2:]))
