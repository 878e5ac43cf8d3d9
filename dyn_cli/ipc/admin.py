"""Messages on the admin socket, between a command such as `dyn scale` and a running launcher.

A connection carries one `AdminRequest`. The launcher replies with a `LogLine` for each line that
it logs while it works on the request, and then with one `AdminResult`. The command and the
launcher may be different releases of dyn, so tags and field names on the wire never change.
"""

from typing import Literal

from msgspec import Struct, field

from dyn_cli.core.errors import ErrorInfo
from dyn_cli.ipc.control import LogLevel, WorkerUpdate

ServerHealth = Literal["ready", "healing", "waiting"]
"""A `healing` server is restarting a worker.

A `waiting` server cannot reach etcd, or is a `dyn frontend` that has no worker yet.
"""


class DescribeRequest(Struct, frozen=True, tag="Describe"):
    """A request for the server's state, which changes nothing."""


class ScaleRequest(Struct, frozen=True, tag="Scale"):
    """A request to change the number of workers in one pool."""

    workers: int
    pool: str | None = None
    max_workers: int | None = None
    """The upper end of an autoscaling range, of which `workers` is then the lower."""


class UnloadRequest(Struct, frozen=True, tag=True):
    """A request to stop the workers of a pool that is loaded on demand, until its next request."""

    pool: str | None = None


class AdapterRequest(Struct, frozen=True, tag=True):
    """A request to load a LoRA adapter from a directory, or without one, to unload it."""

    name: str
    path: str | None
    model: str | None = None


class WeightsRequest(Struct, frozen=True, tag=True):
    """A request to replace a model's weights with the checkpoint in a directory."""

    path: str
    version: str | None = None
    is_rolling: bool = True
    model: str | None = None


class ReloadRequest(Struct, frozen=True, tag="Reload"):
    """A request to read the config file again and replace the workers."""


class StopRequest(Struct, frozen=True, tag="Stop"):
    """A request to stop the server. The connection closes once the launcher has exited."""

    force: bool = False


class ServerInfo(Struct, frozen=True, kw_only=True):
    """The launcher's description of its server."""

    name: str
    pid: int
    url: str
    state: Literal["starting", ServerHealth, "changing", "stopping"]
    log: str | None
    """The path of the log file, which only a detached server has."""
    frontends: list[str]
    """The paths of the sockets at which the frontends report their status."""
    api_key: str | None
    workers: list[WorkerUpdate] = []
    version: str = ""
    """The launcher's release of dyn. The first release reports none."""

    @property
    def shown_state(self) -> str:
        """`state`, or `degraded` for a server that is ready except for its parked workers."""
        has_parked = any(worker.state == "parked" for worker in self.workers)
        return "degraded" if self.state == "ready" and has_parked else self.state

    def summarize(self) -> dict[str, object]:
        """Return the fields that `--json` prints."""
        address = {"name": self.name, "url": self.url, "pid": self.pid}
        return address | {"state": self.shown_state, "log": self.log}


class LogLine(Struct, frozen=True, tag="Said"):
    """A message for the console, with the name of the process that it came from."""

    source: str
    text: str
    level: LogLevel | None = None
    """None for raw output, such as an engine's own log lines."""


class AdminResult(Struct, frozen=True, tag="Outcome"):
    """The last reply to a request: the server's state, and the error if the request failed."""

    server: ServerInfo = field(name="tree")
    failure: ErrorInfo | None = None


ChangeRequest = ScaleRequest | UnloadRequest | ReloadRequest | AdapterRequest | WeightsRequest
AdminRequest = DescribeRequest | ChangeRequest | StopRequest
AdminReply = LogLine | AdminResult
