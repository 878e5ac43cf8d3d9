"""Merges the reports of the host and disk KV tiers into an engine's own cache events and load.

The tiers run inside the engine's processes, one set for each data-parallel rank. Each rank connects
to a Unix socket of the worker, and sends a `TierReport` whenever its tiers change.
"""

import asyncio
import logging
import socket
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from dyn_cli.backends.common.kv_offload import (
    build_offload_error,
    check_cache_identity,
    read_recorded_config_error,
)
from dyn_cli.core.blocks import AllBlocksCleared, CacheEvent, CacheTier
from dyn_cli.core.engine import Engine, EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import LinkError
from dyn_cli.core.kv_offload import OffloadConfig, TierReport, TierStats
from dyn_cli.core.request import EngineOutput, Request
from dyn_cli.core.tasks import wait_all
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.kvcache.events.mirror import CacheMirror
from dyn_cli.kvcache.events.publisher import REPORT_SOCKET_NAME

log = logging.getLogger(__name__)

_ReportChannel = MessageChannel[TierReport, None]


@contextmanager
def listen_for_tier_reports(offload: OffloadConfig) -> Iterator[socket.socket]:
    """Listen on the report socket while the engine starts, which is when its ranks connect.

    If the start fails because a rank rejected the offload settings, raise that rank's error, since
    the engine's own error would hide the cause. After a good start, the socket stays open.
    """
    listener = socket.create_server(
        offload.path(REPORT_SOCKET_NAME), family=socket.AF_UNIX, backlog=1024
    )
    try:
        yield listener
    except Exception as error:
        listener.close()
        config_error = read_recorded_config_error(offload)
        if config_error:
            raise config_error from error
        raise


class TieredEngine:
    """Wraps an engine, so that its cache events and load also cover the host and disk tiers."""

    def __init__(self, engine: Engine, offload: OffloadConfig, listener: socket.socket) -> None:
        if not engine.info.prefix_caching:
            raise build_offload_error("the engine's prefix cache is off")
        self._engine = engine
        self._offload = offload
        self._listener = listener
        self._channels: list[_ReportChannel] = []
        # These two lists have one entry for each data-parallel rank.
        self._mirrors = [CacheMirror() for _ in range(engine.info.dp_size)]
        self._stats: list[dict[CacheTier, TierStats]] = [{} for _ in self._mirrors]

    @property
    def info(self) -> EngineInfo:
        return self._engine.info

    async def connect(self, *, has_reporters: bool) -> None:
        """Accept each rank's connection and first report. Call this after the engine's warm-up.

        The first report lists the blocks already on disk, so the router knows them from the start.
        """
        check_cache_identity(self._offload)
        with self._listener:
            self._listener.setblocking(False)
            for _ in range(len(self._mirrors) if has_reporters else 0):
                connection, _address = await asyncio.get_running_loop().sock_accept(self._listener)
                streams = await asyncio.open_unix_connection(sock=connection)
                channel: _ReportChannel = MessageChannel(*streams, TierReport)
                self._channels.append(channel)
                self._apply_report(await channel.receive())
        if self._stats[0]:
            sizes = (
                f"{s.capacity_blocks} in the {tier} tier" for tier, s in self._stats[0].items()
            )
            log.info(
                "KV offloading has room for blocks of %d tokens: %s. %d blocks are already stored.",
                self.info.block_size,
                " and ".join(sizes),
                len(self._mirrors[0]),
            )

    def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        return self._engine.generate(request)

    async def run(self, publish: PublishEvents) -> None:
        def publish_engine_events(dp_rank: int, events: list[CacheEvent]) -> None:
            # The router applies this event to every tier, but the engine cleared only its own
            # cache. So announce the offloaded blocks again.
            if any(isinstance(event, AllBlocksCleared) for event in events):
                events = [*events, *self._mirrors[dp_rank].snapshot()]
            publish(dp_rank, events)

        for dp_rank, mirror in enumerate(self._mirrors):
            publish(dp_rank, mirror.snapshot())
        forwarders = (self._forward_reports(channel, publish) for channel in self._channels)
        await wait_all(self._engine.run(publish_engine_events), *forwarders)

    def load(self) -> list[RankLoad]:
        pairs = zip(self._engine.load(), self._stats, strict=True)
        return [replace(load, tiers=load.tiers | stats) for load, stats in pairs]

    def close(self) -> None:
        self._engine.close()

    async def _forward_reports(self, channel: _ReportChannel, publish: PublishEvents) -> None:
        try:
            with suppress(LinkError):  # The engine has died, and its `run` raises a better error.
                while True:
                    report = await channel.receive()
                    self._apply_report(report)
                    if report.events:
                        publish(report.dp_rank, report.events)
        finally:
            await channel.close()

    def _apply_report(self, report: TierReport) -> None:
        self._mirrors[report.dp_rank].apply(report.events)
        self._stats[report.dp_rank] = report.stats
