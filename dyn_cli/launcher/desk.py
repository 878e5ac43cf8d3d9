"""Takes the orders of `dyn status`, `scale`, `reload` and `stop`."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from msgspec.structs import replace

from dyn_cli.config.settings import Settings
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import DynError, Failure, LaunchError
from dyn_cli.core.tasks import Background
from dyn_cli.launcher.display import Display
from dyn_cli.launcher.plan import Pool
from dyn_cli.link.admin import Description, Order, Outcome, Reload, Reply, Said, Scale, Stop
from dyn_cli.link.channel import Channel

_Caller = Channel[Order, Reply]


class AnyTree(Protocol):
    @property
    def cards(self) -> list[ModelCard]: ...

    @property
    def is_whole(self) -> bool: ...

    async def start(self, pools: Sequence[Pool]) -> None: ...

    async def heal(self) -> None: ...

    async def scale(self, workers: int, pool_name: str | None) -> None: ...

    async def reload(self, settings: Settings) -> None: ...

    async def drain(self) -> None: ...


class Desk:
    def __init__(
        self,
        tree: AnyTree,
        about: Description,
        display: Display,
        read_settings: Callable[[], Settings],
        stop: Callable[[], None],
    ) -> None:
        self.about = about
        self._tree = tree
        self._display = display
        self._read_settings = read_settings
        self._stop = stop
        self._change: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def open(self, listener: socket.socket) -> AsyncIterator[None]:
        async with Background() as tasks:

            def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                tasks.start(self._attend(Channel(reader, writer, Order), writer))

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
                case Scale(workers, pool):
                    await self._alter(caller, lambda: self._tree.scale(workers, pool))
                case Reload():
                    await self._alter(caller, lambda: self._tree.reload(self._read_settings()))
                case Stop(force):
                    os.dup(writer.get_extra_info("socket").fileno())  # stays open until the exit
                    for _ in range(force + (self.about.state != "stopping")):
                        self._stop()
        except DynError as error:
            caller.send(Outcome(self._description(), Failure.of(error)))
        else:
            caller.send(Outcome(self._description()))
        finally:
            await caller.close()

    async def _alter(self, caller: _Caller, change: Callable[[], Awaitable[None]]) -> None:
        """It goes on if the caller leaves, since half a change is worse than either end."""
        if (state := self._description().state) not in ("ready", "healing"):
            raise LaunchError(f"The tree is {state}. `dyn wait` waits until it is ready.")
        with self._display.copied_to(lambda source, text: caller.send(Said(source, text))):
            self._change = changing = asyncio.ensure_future(change())
            await asyncio.wait([changing])
        self._change = None
        if changing.cancelled():
            raise LaunchError("The tree was stopped meanwhile.")
        changing.result()

    def _description(self) -> Description:
        if self.about.state != "ready":
            return self.about
        if self._change:
            return replace(self.about, state="changing")
        return self.about if self._tree.is_whole else replace(self.about, state="healing")
