"""What a command and a running launcher say, on the socket in its private run folder.

A connection carries one order. The launcher's lines follow as `LogLine`, and then its `AdminResult`.
"""

from typing import Literal

from msgspec import Struct

from dyn_cli.core.errors import ErrorInfo
from dyn_cli.ipc.control import WorkerUpdate

ServerHealth = Literal["ready", "healing", "waiting"]
"""One that is `waiting` cannot reach etcd, or is a frontend that has no worker."""


class DescribeRequest(Struct, frozen=True, tag="Describe"):
    pass


class ScaleRequest(Struct, frozen=True, tag="Scale"):
    workers: int
    pool: str | None = None


class ReloadRequest(Struct, frozen=True, tag="Reload"):
    pass


class StopRequest(Struct, frozen=True, tag="Stop"):
    """The connection closes once the launcher has exited."""

    force: bool = False


class ServerInfo(Struct, frozen=True, kw_only=True):
    name: str
    pid: int
    url: str
    state: Literal["starting", ServerHealth, "changing", "stopping"]
    log: str | None
    frontends: list[str]
    """Their sockets."""
    api_key: str | None
    workers: list[WorkerUpdate] = []

    def facts(self) -> dict[str, object]:
        """Those that scripts are given."""
        return {name: getattr(self, name) for name in ("name", "url", "pid", "state", "log")}


class LogLine(Struct, frozen=True, tag="Said"):
    source: str
    text: str


class AdminResult(Struct, frozen=True, tag="Outcome"):
    tree: ServerInfo
    failure: ErrorInfo | None = None


AdminRequest = DescribeRequest | ScaleRequest | ReloadRequest | StopRequest
AdminReply = LogLine | AdminResult
