"""Takes the orders of `dyn status`, `scale`, `reload` and `stop`."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from msgspec.structs import replace

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import DynError, ErrorInfo, LaunchError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.tasks import TaskSet
from dyn_cli.ipc.admin import (
    AdminReply,
    AdminRequest,
    AdminResult,
    ReloadRequest,
    ScaleRequest,
    ServerHealth,
    ServerInfo,
    StopRequest,
)
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import WorkerUpdate
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.planning.pools import PoolPlan

_Caller = MessageChannel[AdminRequest, AdminReply]


class AnyTree(Protocol):
    @property
    def cards(self) -> list[ModelCard]: ...

    @property
    def workers(self) -> list[WorkerUpdate]: ...

    @property
    def health(self) -> ServerHealth: ...

    async def start(self, pools: Sequence[PoolPlan]) -> None: ...

    async def heal(self) -> None: ...

    async def scale(self, workers: int, pool_name: str | None) -> None: ...

    async def reload(self, settings: ServerSettings) -> None: ...

    async def drain(self) -> None: ...


class AdminServer:
    def __init__(
        self,
        tree: AnyTree,
        about: ServerInfo,
        console: Console,
        read_settings: Callable[[], ServerSettings],
        stop: Callable[[], None],
    ) -> None:
        self.about = about
        self._tree = tree
        self._console = console
        self._read_settings = read_settings
        self._stop = stop
        self._change: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def open(self, listener: socket.socket) -> AsyncIterator[None]:
        async with TaskSet() as tasks:

            def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                tasks.start(self._attend(MessageChannel(reader, writer, AdminRequest), writer))

            server = await asyncio.start_unix_server(accept, sock=listener.dup())
            try:
                yield
            finally:
                server.close()

    async def close_for_changes(self) -> None:
        self.about = replace(self.about, state="stopping")
        if self._change:
            self._change.cancel()
            await asyncio.wait([self._change])

    async def _attend(self, caller: _Caller, writer: asyncio.StreamWriter) -> None:
        try:
            match await caller.receive():
                case ScaleRequest(workers, pool):
                    await self._alter(caller, lambda: self._tree.scale(workers, pool))
                case ReloadRequest():
                    await self._alter(caller, lambda: self._tree.reload(self._read_settings()))
                case StopRequest(force):
                    _keep_open_until_the_exit(writer)
                    if self.about.state != "stopping":
                        self._stop()
                    if force:  # as a second Ctrl-C does
                        self._stop()
        except DynError as error:
            caller.send(AdminResult(self._description(), ErrorInfo.of(error)))
        else:
            caller.send(AdminResult(self._description()))
        finally:
            await caller.close()

    async def _alter(self, caller: _Caller, change: Callable[[], Awaitable[None]]) -> None:
        """It goes on if the caller leaves, since half a change is worse than either end."""
        if (state := self._description().state) in ("starting", "changing", "stopping"):
            raise LaunchError(f"The tree is {state}. `dyn wait` waits until it is ready.")
        with self._console.forward_to(caller.send):
            self._change = changing = asyncio.ensure_future(change())
            await asyncio.wait([changing])
        self._change = None
        if changing.cancelled():
            raise LaunchError("The tree was stopped meanwhile.")
        changing.result()

    def _description(self) -> ServerInfo:
        state = self.about.state
        if state == "ready":
            state = "changing" if self._change else self._tree.health
        return replace(self.about, state=state, workers=self._tree.workers)


def _keep_open_until_the_exit(writer: asyncio.StreamWriter) -> None:
    """The kernel closes this copy, and so tells `dyn stop` that the launcher has really gone."""
    os.dup(writer.get_extra_info("socket").fileno())
