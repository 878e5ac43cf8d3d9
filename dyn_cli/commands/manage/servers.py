"""A running tree, as the commands that look after it see it."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dyn_cli.commands.manage.address import DEFAULT_URL, ServerAddress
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

_ANSWER_S = 10


class ServerNotRunning(LaunchError):
    pass


@dataclass(frozen=True, slots=True)
class RunningServer:
    name: str
    desk: Path

    def describe(self) -> ServerInfo:
        return self.order(DescribeRequest(), timeout_s=_ANSWER_S)

    def status(self) -> ServerStatus | None:
        """None while no frontend answers."""
        shares = asyncio.run(gather_snapshots(self.describe().frontends))
        for other in shares[1:]:
            shares[0].status.add(other.status)
        return shares[0].status if shares else None

    def order(
        self,
        order: AdminRequest,
        on_line: Callable[[str, str], None] = lambda *_: None,
        timeout_s: float | None = None,
    ) -> ServerInfo:
        try:
            with socket.socket(socket.AF_UNIX) as desk:
                desk.settimeout(timeout_s)
                desk.connect(str(self.desk))
                desk.sendall(encode_frame(order))
                while isinstance(reply := receive_blocking(desk, AdminReply), LogLine):
                    on_line(reply.source, reply.text)
                if isinstance(order, StopRequest):
                    desk.settimeout(None)
                    desk.recv(1)
        except (TimeoutError, BlockingIOError):
            raise LaunchError(f"{self.name} does not answer. Is its launcher stopped?") from None
        except (OSError, LinkError) as error:
            raise ServerNotRunning(f"{self.name} has ended.") from error
        if reply.failure:
            raise reply.failure.error()
        description: ServerInfo = reply.tree
        return description


def list_running_servers(environ: Mapping[str, str]) -> list[RunningServer]:
    return [RunningServer(*found) for found in ServerRegistry.open(environ).running().items()]


def find_server(
    name: str | None, environ: Mapping[str, str], *, with_http: bool = False
) -> RunningServer:
    """Without a name: the one at `DYN_URL`, as under `dyn run`, or else the only one."""
    every = [tree for tree in list_running_servers(environ) if not with_http or _has_http(tree)]
    names = ", ".join(tree.name for tree in every)
    if name:
        found, what = [tree for tree in every if tree.name == name], f" named {name}"
    elif url := environ.get("DYN_URL"):
        found, what = [tree for tree in every if _is_at(tree, url)], f" at DYN_URL, {url},"
    else:
        found, what = every, ""
    if len(found) > 1:
        raise ConfigError(f"Several trees are running: {names}. Pick one with --dyn-name.")
    if not found:
        fix = f"These are: {names}." if every else "`dyn serve --dyn-detach` starts one."
        raise ServerNotRunning(
            f"No tree{what} {'serves HTTP' if with_http else 'is running'}. {fix}"
        )
    return found[0]


def find_address(
    url: str | None, name: str | None, api_key: str | None, environ: Mapping[str, str]
) -> ServerAddress:
    """A tree of the user's own also gives its key. Failing all else, it is the usual port."""
    if url and name and name != environ.get("DYN_NAME"):
        raise ConfigError("Give either a URL or --dyn-name.")
    listed = _first_key(environ.get("DYN_API_KEY")) or environ.get(VLLM_API_KEY)
    if not url:
        try:
            tree = find_server(name, environ, with_http=True).describe()
            return ServerAddress.parse(tree.url, api_key or tree.api_key or listed)
        except ServerNotRunning:
            if name:
                raise
    return ServerAddress.parse(url or environ.get("DYN_URL") or DEFAULT_URL, api_key or listed)


def _first_key(variable: str | None) -> str | None:
    """The variable may list several, as for `dyn serve`."""
    keys = read_environment({"DYN_API_KEY": variable}).settings["api-key"].value if variable else ()
    return next(iter(keys), None)


def _has_http(tree: RunningServer) -> bool:
    """A `dyn worker` has none."""
    with suppress(LaunchError):
        return bool(tree.describe().frontends)
    return True


def _is_at(tree: RunningServer, url: str) -> bool:
    with suppress(LaunchError):
        return tree.describe().url == url.rstrip("/").removesuffix("/v1")
    return False
