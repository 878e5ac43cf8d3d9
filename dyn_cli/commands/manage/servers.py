"""Finds the user's running servers on this machine, and sends requests to their launchers."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dyn_cli.commands.manage.address import DEFAULT_URL, ServerAddress
from dyn_cli.commands.manage.selector import ServerSelector
from dyn_cli.config.engine_aliases import VLLM_API_KEY
from dyn_cli.config.sources import read_environment
from dyn_cli.core.errors import ConfigError, LaunchError, LinkError
from dyn_cli.ipc.admin import (
    AdminReply,
    AdminRequest,
    DescribeRequest,
    LogLine,
    ServerInfo,
    StopRequest,
)
from dyn_cli.ipc.channel import encode_frame, receive_blocking
from dyn_cli.ipc.snapshots import gather_snapshots
from dyn_cli.ipc.status import ServerStatus
from dyn_cli.launcher.admin.registry import ServerRegistry

_REPLY_TIMEOUT_S = 10
_ONLY_OWN_SERVERS = (
    "This command finds only the servers that you started on this machine, outside a container."
)


class ServerNotRunning(LaunchError):
    """The server that a command addresses does not exist, or has exited."""


@dataclass(frozen=True, slots=True)
class RunningServer:
    """A server on this machine, which is controlled through its launcher's admin socket."""

    name: str
    admin_socket: Path

    def describe(self) -> ServerInfo:
        """Return the launcher's view of the server."""
        return self.send(DescribeRequest(), timeout_s=_REPLY_TIMEOUT_S)

    def fetch_status(self) -> ServerStatus | None:
        """Return the combined status of all frontends, or None if no frontend responds."""
        snapshots = asyncio.run(gather_snapshots(self.describe().frontends))
        if not snapshots:
            return None
        status = snapshots[0].status
        for other in snapshots[1:]:
            status.add(other.status)
        return status

    def stop(self, *, force: bool) -> None:
        """Stop the server, and wait until its launcher has exited."""
        self.send(StopRequest(force), timeout_s=_REPLY_TIMEOUT_S)

    def send(
        self,
        request: AdminRequest,
        on_log_line: Callable[[LogLine], None] = lambda _: None,
        timeout_s: float | None = None,
    ) -> ServerInfo:
        """Send a request, and return the server's state once the launcher has carried it out.

        `on_log_line` receives what the launcher logs meanwhile. If the request fails, this raises
        the launcher's error.
        """
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(timeout_s)
                connection.connect(str(self.admin_socket))
                connection.sendall(encode_frame(request))
                while isinstance(reply := receive_blocking(connection, AdminReply), LogLine):
                    on_log_line(reply)
                if isinstance(request, StopRequest):
                    # The connection closes when the launcher exits, after draining its requests.
                    connection.settimeout(None)
                    connection.recv(1)
        except (TimeoutError, BlockingIOError):
            raise LaunchError(
                f"The server {self.name} does not respond. Its launcher process may be suspended."
            ) from None
        except (OSError, LinkError) as error:
            raise ServerNotRunning(f"The server {self.name} has exited.") from error
        if reply.failure:
            raise reply.failure.to_error()
        info: ServerInfo = reply.server
        return info


def list_running_servers(environ: Mapping[str, str]) -> list[RunningServer]:
    sockets = ServerRegistry.open(environ).list_running()
    return [RunningServer(name, admin_socket) for name, admin_socket in sockets.items()]


def find_server(
    selector: ServerSelector, environ: Mapping[str, str], *, needs_http: bool = False
) -> RunningServer:
    """Return the user's server that `selector` chooses, or else the only one that is running.

    `needs_http` leaves out every `dyn worker`.
    """
    servers = list_running_servers(environ)
    if needs_http:
        servers = [server for server in servers if _serves_http(server)]
    matches = [server for server in servers if _is_selected(server, selector)]
    names = ", ".join(server.name for server in servers)
    if len(matches) > 1:
        flags = "--dyn-name" if selector.is_set else "--dyn-name or --port"
        raise ConfigError(f"Several servers are running: {names}. Pick one with {flags}.")
    if not matches:
        fix = (
            f"Running servers: {names}." if servers else "Start one with `dyn serve --dyn-detach`."
        )
        if selector.http_url:
            fix = f"{_ONLY_OWN_SERVERS} {fix}"
        raise ServerNotRunning(
            f"No {selector.describe()} is {'serving HTTP' if needs_http else 'running'}. {fix}"
        )
    return matches[0]


def find_address(
    selector: ServerSelector, api_key: str | None, environ: Mapping[str, str]
) -> ServerAddress:
    """Return the address for an HTTP command such as `dyn chat`.

    The first of these applies: a URL on the command line, a running server of the user's (which
    also supplies its API key), `--port` or `DYN_URL`, and the default port of this machine.
    """
    if not selector.url or selector.is_from_environment:
        try:
            info = find_server(selector, environ, needs_http=True).describe()
            return ServerAddress.parse(info.url, api_key or info.api_key or _read_api_key(environ))
        except ServerNotRunning:
            if selector.name:
                raise
    return ServerAddress.parse(selector.http_url or DEFAULT_URL, api_key or _read_api_key(environ))


def find_server_or_address(
    selector: ServerSelector, api_key: str | None, environ: Mapping[str, str]
) -> RunningServer | ServerAddress:
    """Return the user's own server, or else the address of whatever has the port or the URL."""
    try:
        return find_server(selector, environ)
    except ServerNotRunning:
        if not (selector.http_url and selector.may_serve_http):
            raise
    return ServerAddress.parse(selector.http_url, api_key or _read_api_key(environ))


def _read_api_key(environ: Mapping[str, str]) -> str | None:
    """Return the first key in `DYN_API_KEY`, which may list several, or else `VLLM_API_KEY`."""
    keys = ()
    if environ.get("DYN_API_KEY"):
        keys = read_environment({"DYN_API_KEY": environ["DYN_API_KEY"]}).options["api-key"].value
    return next(iter(keys), environ.get(VLLM_API_KEY))


def _serves_http(server: RunningServer) -> bool:
    """Return False for a `dyn worker`. A server that does not respond might serve HTTP."""
    with suppress(LaunchError):
        return bool(server.describe().frontends)
    return True


def _is_selected(server: RunningServer, selector: ServerSelector) -> bool:
    if not selector.http_url:
        return selector.name in (None, server.name)
    with suppress(LaunchError):
        return selector.matches_url(server.describe().url)
    return False
