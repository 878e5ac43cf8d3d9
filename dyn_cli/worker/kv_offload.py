"""Adds what the host and disk tiers report to an engine's own events and load."""

import asyncio
import logging
import socket
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from dyn_cli.backends.common.kv_offload import (
    check_identity,
    offload_error,
    read_recorded_config_error,
)
from dyn_cli.core.blocks import AllBlocksCleared, CacheEvent, CacheTier
from dyn_cli.core.engine import Engine, PublishEvents, RankLoad
from dyn_cli.core.errors import LinkError
from dyn_cli.core.kv_offload import OffloadConfig, TierReport, TierStats
from dyn_cli.core.request import EngineOutput, Request
from dyn_cli.core.tasks import wait_all
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.kvcache.events.mirror import CacheMirror
from dyn_cli.kvcache.events.publisher import REPORTS

log = logging.getLogger(__name__)

_Link = MessageChannel[TierReport, None]


@contextmanager
def expecting_tiers(offload: OffloadConfig) -> Iterator[socket.socket]:
    """Around an engine's start, during which its leaders connect to the socket."""
    listener = socket.create_server(offload.path(REPORTS), family=socket.AF_UNIX, backlog=1024)
    try:
        yield listener
    except Exception as error:
        listener.close()
        if refusal := read_recorded_config_error(offload):
            raise refusal from error
        raise


class TieredEngine:
    def __init__(self, engine: Engine, offload: OffloadConfig, listener: socket.socket) -> None:
        if not engine.info.prefix_caching:
            raise offload_error("the engine's prefix cache is off")
        self.info = engine.info
        self.metrics = getattr(engine, "metrics", None)
        self._engine = engine
        self._offload = offload
        self._listener = listener
        self._links: list[_Link] = []
        self._held = [CacheMirror() for _ in range(self.info.dp_size)]
        self._stats: list[dict[CacheTier, TierStats]] = [{} for _ in self._held]

    async def warm_up(self) -> None:
        """Waits for each rank's first report, so that the router knows of a warm start."""
        if warm_up := getattr(self._engine, "warm_up", None):
            await warm_up()
            self.info = self._engine.info
        check_identity(self._offload)
        with self._listener:
            self._listener.setblocking(False)
            for _ in self._held if getattr(self._engine, "has_reporters", True) else ():
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                streams = await asyncio.open_unix_connection(sock=connection)
                self._links.append(MessageChannel(*streams, TierReport))
                self._note(await self._links[-1].receive())
        if stats := self._stats[0]:
            sizes = (f"{tier} {s.capacity_blocks} blocks" for tier, s in stats.items())
            log.info(
                "KV tiers: %s, of %d tokens each; %d are stored already",
                *(", ".join(sizes), self.info.block_size, len(self._held[0])),
            )

    def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        return self._engine.generate(request)

    async def run(self, publish: PublishEvents) -> None:
        def publish_the_engines(dp_rank: int, events: list[CacheEvent]) -> None:
            if any(
                isinstance(event, AllBlocksCleared) for event in events
            ):  # which means every tier
                events = [*events, *self._held[dp_rank].snapshot()]
            publish(dp_rank, events)

        for dp_rank, held in enumerate(self._held):
            publish(dp_rank, held.snapshot())
        followers = (self._follow(link, publish) for link in self._links)
        await wait_all(self._engine.run(publish_the_engines), *followers)

    def load(self) -> list[RankLoad]:
        pairs = zip(self._engine.load(), self._stats, strict=True)
        return [replace(load, tiers=load.tiers | stats) for load, stats in pairs]

    def close(self) -> None:
        self._engine.close()

    async def _follow(self, link: _Link, publish: PublishEvents) -> None:
        try:
            with suppress(LinkError):  # the engine has died, which its own `run` explains
                while True:
                    self._note(report := await link.receive())
                    if report.events:
                        publish(report.dp_rank, report.events)
        finally:
            await link.close()

    def _note(self, report: TierReport) -> None:
        self._held[report.dp_rank].apply(report.events)
        self._stats[report.dp_rank] = report.stats
