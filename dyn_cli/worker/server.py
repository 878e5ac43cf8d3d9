"""Accepts frontends' links, and keeps them all informed of the engine's cache and load."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from dyn_cli.core.blocks import BlocksStored, CacheEvent
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.routing import TargetLoad
from dyn_cli.core.tasks import wait_all
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.ipc.link import (
    PROTOCOL_VERSION,
    CacheUpdate,
    Heartbeat,
    ToFrontend,
    ToWorker,
    WorkerDraining,
    WorkerHello,
)
from dyn_cli.ipc.transport import LinkSettings, listen
from dyn_cli.kvcache.events.mirror import CacheMirror
from dyn_cli.worker.runner import RequestRunner
from dyn_cli.worker.session import LinkSession

_MAX_HEARTBEAT_S = 0.25


class LinkServer:
    def __init__(
        self, worker_id: str, pipeline: RequestRunner, info: EngineInfo, model: ModelSpec
    ) -> None:
        self._id = worker_id
        self._engine = pipeline.engine
        self._pipeline = pipeline
        self._info = info
        self._model = model
        self._caches = [CacheMirror() for _ in range(info.dp_size)]
        self._links: dict[MessageChannel[ToWorker, ToFrontend], asyncio.Task[None]] = {}
        self._sequences: dict[MessageChannel[ToWorker, ToFrontend], LinkSession] = {}
        self._leaving = False

    @asynccontextmanager
    async def listening(self, where: str | LinkSettings) -> AsyncIterator[str]:
        """At a socket's path, or for other hosts. Yields the address."""
        if isinstance(where, str):
            server, address = await asyncio.start_unix_server(self._accept, where), where
        else:
            server, address = await listen(self._accept, where)
        try:
            yield address
        finally:
            server.close()
            for task in self._links.values():
                task.cancel()
            await self._links_closed()

    async def run(self, stall_timeout_s: float, progress_timeout_s: float) -> None:
        """Raises if the engine dies or hangs."""
        ranks = [self._pipeline.progress[n] for n in range(self._info.dp_size)]
        await wait_all(
            self._engine.run(self._publish),
            self._beat(min(stall_timeout_s / 10, _MAX_HEARTBEAT_S)),
            *(rank.watch(stall_timeout_s, progress_timeout_s) for rank in ranks),
        )

    async def drain(self, timeout_s: float) -> None:
        """Each frontend closes its link once it has no request here."""
        self._leaving = True
        self._broadcast(WorkerDraining())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._links_closed(), timeout_s)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._leaving:
            writer.close()
            return
        link: MessageChannel[ToWorker, ToFrontend] = MessageChannel(reader, writer, ToWorker)
        link.send(
            WorkerHello(
                protocol_version=PROTOCOL_VERSION,
                worker=self._id,
                pid=os.getpid(),
                card=self._model.card,
                engine=self._info,
                cached=[cache.snapshot() for cache in self._caches],
            )
        )
        self._links[link] = asyncio.create_task(self._serve(link))

    async def _serve(self, link: MessageChannel[ToWorker, ToFrontend]) -> None:
        sequences = self._sequences[link] = LinkSession(link, self._pipeline, self._model)
        try:
            self._send_load([link])
            await sequences.serve()
        finally:
            del self._sequences[link]
            await link.close()
            del self._links[link]

    async def _links_closed(self) -> None:
        if self._links:
            await asyncio.wait(self._links.values())

    def _publish(self, dp_rank: int, events: list[CacheEvent]) -> None:
        self._pipeline.progress[dp_rank].is_made |= any(map(_is_computation, events))
        self._caches[dp_rank].apply(events)
        self._broadcast(CacheUpdate(dp_rank, events))

    async def _beat(self, interval_s: float) -> None:
        while True:
            self._send_load(self._sequences)
            await asyncio.sleep(interval_s)

    def _send_load(self, links: Iterable[MessageChannel[ToWorker, ToFrontend]]) -> None:
        load = self._pipeline.tally.added_to(self._engine.load())
        for link in links:
            others = [s.booked for other, s in self._sequences.items() if other is not link]
            totals = [sum((booked[n] for booked in others), TargetLoad()) for n in range(len(load))]
            link.send(Heartbeat(load, totals, len(others)))

    def _broadcast(self, message: ToFrontend) -> None:
        for link in self._links:
            link.send(message)


def _is_computation(event: CacheEvent) -> bool:
    """Other workers' blocks arrive on a shared disk whatever this engine does."""
    return isinstance(event, BlocksStored) and event.tier == "device"
