"""A running tree, as the commands that look after it see it."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dyn_cli.commands.manage.address import DEFAULT_URL, Address
from dyn_cli.config.engine_aliases import VLLM_API_KEY
from dyn_cli.config.sources import read_variables
from dyn_cli.core.errors import ConfigError, LaunchError, LinkError
from dyn_cli.ipc.admin import Describe, Description, Order, Reply, Said, Stop
from dyn_cli.ipc.channel import frame, receive
from dyn_cli.ipc.snapshots import gather_shares
from dyn_cli.ipc.status import TreeStatus
from dyn_cli.launcher.admin.registry import Registry

_ANSWER_S = 10


class NotRunning(LaunchError):
    pass


@dataclass(frozen=True, slots=True)
class RunningTree:
    name: str
    desk: Path

    def describe(self) -> Description:
        return self.order(Describe(), timeout_s=_ANSWER_S)

    def status(self) -> TreeStatus | None:
        """None while no frontend answers."""
        shares = asyncio.run(gather_shares(self.describe().frontends))
        for other in shares[1:]:
            shares[0].status.add(other.status)
        return shares[0].status if shares else None

    def order(
        self,
        order: Order,
        on_line: Callable[[str, str], None] = lambda *_: None,
        timeout_s: float | None = None,
    ) -> Description:
        try:
            with socket.socket(socket.AF_UNIX) as desk:
                desk.settimeout(timeout_s)
                desk.connect(str(self.desk))
                desk.sendall(frame(order))
                while isinstance(reply := receive(desk, Reply), Said):
                    on_line(reply.source, reply.text)
                if isinstance(order, Stop):
                    desk.settimeout(None)
                    desk.recv(1)
        except (TimeoutError, BlockingIOError):
            raise LaunchError(f"{self.name} does not answer. Is its launcher stopped?") from None
        except (OSError, LinkError) as error:
            raise NotRunning(f"{self.name} has ended.") from error
        if reply.failure:
            raise reply.failure.error()
        description: Description = reply.tree
        return description


def running_trees(environ: Mapping[str, str]) -> list[RunningTree]:
    return [RunningTree(*found) for found in Registry.open(environ).running().items()]


def find_tree(
    name: str | None, environ: Mapping[str, str], *, with_http: bool = False
) -> RunningTree:
    """Without a name: the one at `DYN_URL`, as under `dyn run`, or else the only one."""
    every = [tree for tree in running_trees(environ) if not with_http or _has_http(tree)]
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
        raise NotRunning(f"No tree{what} {'serves HTTP' if with_http else 'is running'}. {fix}")
    return found[0]


def find_address(
    url: str | None, name: str | None, api_key: str | None, environ: Mapping[str, str]
) -> Address:
    """A tree of the user's own also gives its key. Failing all else, it is the usual port."""
    if url and name and name != environ.get("DYN_NAME"):
        raise ConfigError("Give either a URL or --dyn-name.")
    listed = _first_key(environ.get("DYN_API_KEY")) or environ.get(VLLM_API_KEY)
    if not url:
        try:
            tree = find_tree(name, environ, with_http=True).describe()
            return Address.parse(tree.url, api_key or tree.api_key or listed)
        except NotRunning:
            if name:
                raise
    return Address.parse(url or environ.get("DYN_URL") or DEFAULT_URL, api_key or listed)


def _first_key(variable: str | None) -> str | None:
    """The variable may list several, as for `dyn serve`."""
    keys = read_variables({"DYN_API_KEY": variable}).settings["api-key"].value if variable else ()
    return next(iter(keys), None)


def _has_http(tree: RunningTree) -> bool:
    """A `dyn worker` has none."""
    with suppress(LaunchError):
        return bool(tree.describe().frontends)
    return True


def _is_at(tree: RunningTree, url: str) -> bool:
    with suppress(LaunchError):
        return tree.describe().url == url.rstrip("/").removesuffix("/v1")
    return False
