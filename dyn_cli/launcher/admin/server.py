"""The launcher's end of the admin socket, used by `dyn status`, `scale`, `reload` and `stop`."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from msgspec.structs import replace

from dyn_cli.config.resolution import check_config_has_settings
from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError, DynError, ErrorInfo, LaunchError
from dyn_cli.core.scaling import WorkerRange
from dyn_cli.core.tasks import TaskSet, run_in_thread
from dyn_cli.ipc.admin import (
    AdapterRequest,
    AdminReply,
    AdminRequest,
    AdminResult,
    ReloadRequest,
    ScaleRequest,
    ServerInfo,
    StopRequest,
    UnloadRequest,
    WeightsRequest,
)
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.unix_server import serve_unix_socket
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.deployment import Deployment
from dyn_cli.launcher.servers.base import ManagedServer

_SLOW_CLIENT_TIMEOUT_S = 300
_AdminChannel = MessageChannel[AdminRequest, AdminReply]


class AdminServer:
    """The handler of admin requests, which also tracks the state that `dyn status` shows."""

    def __init__(
        self,
        server: ManagedServer,
        info: ServerInfo,
        console: Console,
        read_settings: Callable[[], ServerSettings],
        request_stop: Callable[[], None],
    ) -> None:
        self.info = info
        self._server = server
        self._console = console
        self._read_settings = read_settings
        self._request_stop = request_stop
        self._tasks = TaskSet(logs_errors=True)  # a command that fails must not stop the server
        self._change: asyncio.Task[DynError | None] | None = None

    @asynccontextmanager
    async def serve(self, listener: socket.socket) -> AsyncIterator[None]:
        """Handle connections to `listener` during the block."""

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.start(self._handle(MessageChannel(reader, writer, AdminRequest), writer))

        async with self._tasks, serve_unix_socket(listener.getsockname(), accept, listener.dup()):
            yield

    def mark_ready(self) -> None:
        """Allow `dyn scale` and `dyn reload` from now on."""
        self.info = replace(self.info, state="ready")

    async def mark_stopping(self) -> None:
        """Reject further changes, and cancel the one that is running."""
        self.info = replace(self.info, state="stopping")
        if self._change:
            self._change.cancel()
            await asyncio.wait([self._change])

    async def _handle(self, client: _AdminChannel, writer: asyncio.StreamWriter) -> None:
        try:
            match await client.receive():
                case ScaleRequest(workers, pool, max_workers):
                    limits = WorkerRange(workers, max_workers or workers)
                    await self._run_change(client, lambda target: target.scale(limits, pool))
                case UnloadRequest(pool):
                    await self._run_change(client, lambda target: target.unload(pool))
                case AdapterRequest() | WeightsRequest() as request:
                    await self._run_change(client, lambda target: target.update_model(request))
                case ReloadRequest():
                    await self._run_change(client, self._reload)
                case StopRequest(force):
                    _keep_open_until_exit(writer)
                    if self.info.state != "stopping":
                        self._request_stop()
                    if force:  # like a second Ctrl-C
                        self._request_stop()
        except DynError as error:
            client.send(AdminResult(self._describe(), ErrorInfo.from_error(error)))
        else:
            client.send(AdminResult(self._describe()))
        finally:
            # The result follows the forwarded log lines, which the command may be slow to print.
            is_stopping = self.info.state == "stopping"
            await client.close(1 if is_stopping else _SLOW_CLIENT_TIMEOUT_S)

    async def _run_change(
        self, client: _AdminChannel, change: Callable[[Deployment], Awaitable[None]]
    ) -> None:
        """Run a change while copying the log to the client.

        The change continues if the client disconnects, because half a change is worse than either
        the old or the new state.
        """
        state, deployment = self._describe().state, self._server.deployment
        if state == "stopping":
            raise LaunchError("The server is stopping, so it takes no more changes.")
        if state in ("starting", "changing"):
            raise LaunchError(f"The server is {state}. Run `dyn wait` to wait until it is ready.")
        if deployment is None:
            raise ConfigError(
                "This server has no workers of its own, because it is a dyn frontend or follows "
                "another host's engine. Give the command to the server that runs the workers."
            )

        async def apply() -> DynError | None:
            try:
                await change(deployment)
            except DynError as error:
                return error
            return None

        with self._console.forward_to(client.send):
            self._change = task = self._tasks.start(apply())
            await asyncio.wait([task])
        self._change = None
        if task.cancelled():
            raise LaunchError("The server was stopped before the change was complete.")
        if task.exception():
            raise LaunchError("The change failed unexpectedly. The server's log has the traceback.")
        error = task.result()
        if error:
            self._console.warning(f"The change was not applied: {str(error).splitlines()[0]}")
            raise error

    async def _reload(self, deployment: Deployment) -> None:
        settings = await run_in_thread(self._read_settings)
        await run_in_thread(check_config_has_settings, settings)
        await deployment.reload(settings)

    def _describe(self) -> ServerInfo:
        state = self.info.state
        if state == "ready":
            state = "changing" if self._change else self._server.health
        workers = list(self._server.directory.workers.values())
        frontends = self._server.frontend_addresses
        return replace(self.info, state=state, workers=workers, frontends=frontends)


def _keep_open_until_exit(writer: asyncio.StreamWriter) -> None:
    """Leak a copy of the socket. The kernel closes it, which tells `dyn stop` of the exit."""
    os.dup(writer.get_extra_info("socket").fileno())
