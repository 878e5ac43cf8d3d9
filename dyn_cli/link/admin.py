"""What a command and a running launcher say, on the socket in its private run folder.

A connection carries one order. The launcher's lines follow as `Said`, and then its `Outcome`.
"""

from typing import Literal

from msgspec import Struct

from dyn_cli.core.errors import Failure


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
    state: Literal["starting", "ready", "healing", "changing", "stopping"]
    log: str | None
    frontends: list[str]
    """Their sockets."""
    api_key: str | None


class Said(Struct, frozen=True, tag=True):
    source: str
    text: str


class Outcome(Struct, frozen=True, tag=True):
    tree: Description
    failure: Failure | None = None


Order = Describe | Scale | Reload | Stop
Reply = Said | Outcome
