"""What a command and a running launcher say, on the socket in its private run folder.

A connection carries one order. The launcher's lines follow as `Said`, and then its `Outcome`.
"""

from typing import Literal

from msgspec import Struct

from dyn_cli.core.errors import Failure
from dyn_cli.ipc.control import WorkerUpdate

Health = Literal["ready", "healing", "waiting"]
"""One that is `waiting` cannot reach etcd, or is a frontend that has no worker."""


class Describe(Struct, frozen=True, tag=True):
    pass


class Scale(Struct, frozen=True, tag=True):
    workers: int
    pool: str | None = None


class Reload(Struct, frozen=True, tag=True):
    pass


class Stop(Struct, frozen=True, tag=True):
    """The connection closes once the launcher has exited."""

    force: bool = False


class Description(Struct, frozen=True, kw_only=True):
    name: str
    pid: int
    url: str
    state: Literal["starting", Health, "changing", "stopping"]
    log: str | None
    frontends: list[str]
    """Their sockets."""
    api_key: str | None
    workers: list[WorkerUpdate] = []

    def facts(self) -> dict[str, object]:
        """Those that scripts are given."""
        return {name: getattr(self, name) for name in ("name", "url", "pid", "state", "log")}


class Said(Struct, frozen=True, tag=True):
    source: str
    text: str


class Outcome(Struct, frozen=True, tag=True):
    tree: Description
    failure: Failure | None = None


Order = Describe | Scale | Reload | Stop
Reply = Said | Outcome
