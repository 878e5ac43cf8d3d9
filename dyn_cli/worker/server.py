"""Accepts links from frontends, and keeps them all informed of the engine's KV cache and load."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import get_args

from msgspec.structs import replace

from dyn_cli.core.blocks import AllBlocksCleared, BlocksStored, CacheEvent
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.routing import TargetLoad
from dyn_cli.core.tasks import TaskSet, wait_all
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.ipc.link import (
    PROTOCOL_VERSION,
    CacheUpdate,
    Heartbeat,
    LinkExtension,
    ResetOutcome,
    ToFrontend,
    ToWorker,
    WorkerDraining,
    WorkerHello,
)
from dyn_cli.ipc.transport import LinkSettings, listen
from dyn_cli.ipc.unix_server import serve_unix_socket
from dyn_cli.kvcache.events.mirror import CacheMirror
from dyn_cli.worker.runner import RequestRunner
from dyn_cli.worker.session import FrontendLink, LinkSession

_HEARTBEATS_PER_STALL_TIMEOUT = 10
_MAX_HEARTBEAT_INTERVAL_S = 0.25


class LinkServer:
    """The worker's server. Each frontend has one link to it, served by one `LinkSession`."""

    def __init__(
        self, worker_id: str, runner: RequestRunner, info: EngineInfo, model: ModelSpec
    ) -> None:
        self._worker_id = worker_id
        self._runner = runner
        self._info = info
        self._model = model
        # A copy of each rank's cache contents, for frontends that connect later.
        self._mirrors = [CacheMirror() for _ in range(info.dp_size)]
        self._tasks = TaskSet(logs_errors=True)  # a frontend reconnects if its link fails
        self._link_tasks: dict[FrontendLink, asyncio.Task[None]] = {}
        self._sessions: dict[FrontendLink, LinkSession] = {}
        self._is_draining = False

    @asynccontextmanager
    async def listen(self, endpoint: str | LinkSettings) -> AsyncIterator[str]:
        """Listen on a Unix socket's path, or on TCP for other hosts, and yield the address."""
        async with self._tasks, AsyncExitStack() as stack:
            if isinstance(endpoint, str):
                await stack.enter_async_context(serve_unix_socket(endpoint, self._accept))
                yield endpoint
            else:
                server, address = await listen(self._accept, endpoint)
                stack.callback(server.close)
                yield address

    async def run(self, stall_timeout_s: float, progress_timeout_s: float) -> None:
        """Run the engine, the heartbeats and the watchdogs. Raise if the engine dies or hangs."""
        watchdogs = [self._runner.watchdogs[dp_rank] for dp_rank in range(self._info.dp_size)]
        interval_s = min(stall_timeout_s / _HEARTBEATS_PER_STALL_TIMEOUT, _MAX_HEARTBEAT_INTERVAL_S)
        await wait_all(
            self._runner.engine.run(self._publish_cache_events),
            self._runner.isolator.run(),
            self._send_heartbeats_forever(interval_s),
            *(watchdog.watch(stall_timeout_s, progress_timeout_s) for watchdog in watchdogs),
        )

    async def drain(self, timeout_s: float) -> None:
        """Reject new links, and wait until the existing ones close or the timeout passes.

        A frontend closes its link when its last request here has finished or migrated.
        """
        self._is_draining = True
        self._broadcast(WorkerDraining())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wait_for_links_to_close(), timeout_s)

    async def close_links(self, timeout_s: float) -> None:
        """Drain, and then abort what is left, so that the engine has no request."""
        await self.drain(timeout_s)
        for task in self._link_tasks.values():
            task.cancel()
        await self._wait_for_links_to_close()

    def accept_links(self, info: EngineInfo) -> None:
        """End a drain, and describe the engine to new links with `info`."""
        self._info, self._is_draining = info, False

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # This is not a coroutine, so no cache event can fall between the snapshot and the moment
        # at which the link starts to receive broadcasts.
        if self._is_draining:
            writer.close()
            return
        link: FrontendLink = MessageChannel(reader, writer, ToWorker)
        link.send(
            WorkerHello(
                protocol_version=PROTOCOL_VERSION,
                worker=self._worker_id,
                pid=os.getpid(),
                card=self._model.card,
                engine=self._info,
                cached=[mirror.snapshot() for mirror in self._mirrors],
                extensions=frozenset(get_args(LinkExtension)),
            )
        )
        self._link_tasks[link] = self._tasks.start(self._serve_link(link))

    async def _serve_link(self, link: FrontendLink) -> None:
        session = self._sessions[link] = LinkSession(
            link, self._runner, self._model, self._reset_cache
        )
        try:
            self._send_heartbeat([link])
            await session.serve()
        finally:
            del self._sessions[link]
            await link.close()
            del self._link_tasks[link]

    async def _reset_cache(self) -> ResetOutcome:
        """Empty the devices' caches, and tell every frontend without waiting for the engine."""
        resetter = self._runner.engine.cache_resetter
        if not resetter:
            return "unsupported"
        if not await resetter.reset_prefix_cache():
            return "busy"
        for dp_rank, mirror in enumerate(self._mirrors):
            offloaded = [
                e for e in mirror.snapshot() if isinstance(e, BlocksStored) and e.tier != "device"
            ]
            self._publish_cache_events(dp_rank, [AllBlocksCleared(), *offloaded])
        return "reset"

    async def _wait_for_links_to_close(self) -> None:
        if self._link_tasks:
            await asyncio.wait(self._link_tasks.values())

    def _publish_cache_events(self, dp_rank: int, events: list[CacheEvent]) -> None:
        if any(map(_shows_progress, events)):
            self._runner.watchdogs[dp_rank].has_progressed = True
        self._mirrors[dp_rank].apply(events)
        self._broadcast(CacheUpdate(dp_rank, events))

    async def _send_heartbeats_forever(self, interval_s: float) -> None:
        while True:
            self._send_heartbeat(self._sessions)
            await asyncio.sleep(interval_s)

    def _send_heartbeat(self, links: Iterable[FrontendLink]) -> None:
        """Send each link the engine's load, and the load that the other frontends have reserved."""
        loads = self._runner.speculation.add_totals(self._runner.engine.load())
        meters = self._runner.prefill_meters
        sharing = self._runner.engine.sharing
        loads = [
            replace(
                load,
                prefill_tokens_per_s=meters[dp_rank].tokens_per_s,
                pull_tokens_per_s=sharing.meters[dp_rank].tokens_per_s if sharing else 0,
            )
            for dp_rank, load in enumerate(loads)
        ]
        for link in links:
            others = [session for other, session in self._sessions.items() if other is not link]
            reserved = [
                sum((session.reserved_load[dp_rank] for session in others), TargetLoad())
                for dp_rank in range(len(loads))
            ]
            link.send(Heartbeat(loads, reserved, len(others)))

    def _broadcast(self, message: ToFrontend) -> None:
        for link in self._link_tasks:
            link.send(message)


def _shows_progress(event: CacheEvent) -> bool:
    """Return whether an event proves that this engine is computing.

    Only device blocks count: other workers keep writing to a shared disk even if this one hangs.
    """
    return isinstance(event, BlocksStored) and event.tier == "device"
