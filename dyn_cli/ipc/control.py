"""What the launcher and a child say on their private socket pair.

The child's job comes first. It travels here and not in the command line, which every user of the
machine can read.
"""

from typing import Any, Literal

from msgspec import Struct

from dyn_cli.core.backend import Probe
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import Failure
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Stage
from dyn_cli.ipc.helper import HelperJob, HelperReply


class HelperPlan(Struct, frozen=True, kw_only=True):
    job: HelperJob
    python: str
    count: int
    startup_timeout_s: float


class ServeModel(Struct, frozen=True, tag=True, kw_only=True):
    """Tells the frontend to load a model's preprocessor, in the place of any that has its name.

    It answers `Loaded`.
    """

    card: ModelCard
    preprocessor: Stage
    postprocessor: Stage
    helpers: HelperPlan | None
    stop_in_reasoning: bool
    allow_auto_truncate: bool = False


class Loaded(Struct, frozen=True, tag=True):
    failure: Failure | None = None


class DropModel(Struct, frozen=True, tag=True):
    name: str


class PutFirst(Struct, frozen=True, tag=True):
    """This model gets the requests that name none."""

    name: str


class WorkerUpdate(Struct, frozen=True, tag=True, kw_only=True):
    """Tells the frontend of a worker. It answers `Linked` once a `listening` one can serve."""

    id: str
    model: str
    pool: str
    address: str
    state: Literal["starting", "listening", "dead", "parked", "removed", "unlisted"]
    """One that is `dead` will start again, and one that is `parked` will not.

    One that is `unlisted` has left etcd, which may be etcd's fault. It goes once its link is down.
    """
    restarts: int = 0
    engine: EngineInfo | None = None
    """As of its last start, so that requests can be checked while it is down."""


class Accept(Struct, frozen=True, tag=True):
    """The frontend has been told all that there is so far, and may take connections."""


class Ping(Struct, frozen=True, tag=True):
    """The child's event loop answers `Pong`."""


class Pong(Struct, frozen=True, tag=True):
    pass


class Drain(Struct, frozen=True, tag=True):
    """Finish what is open, then exit. A message, since engines replace signal handlers."""


class Phase(Struct, frozen=True, tag=True):
    name: str
    done_bytes: int = 0
    total_bytes: int = 0


class Ready(Struct, frozen=True, tag=True):
    pass


class Started(Struct, frozen=True, tag=True):
    """Every child's first report. Its parent knows only the keeper's pid."""

    pid: int


class Listening(Struct, frozen=True, tag=True):
    address: str
    engine: EngineInfo


class Linked(Struct, frozen=True, tag=True):
    worker: str


class Probed(Struct, frozen=True, tag=True):
    probe: Probe


class Flags(Struct, frozen=True, tag=True):
    text: str


class Fetched(Struct, frozen=True, tag=True):
    folder: str


class Tried(Struct, frozen=True, tag=True):
    outcomes: list[dict[str, Any]]


class Failed(Struct, frozen=True, tag=True):
    failure: Failure


Command = ServeModel | DropModel | PutFirst | WorkerUpdate | Accept | Ping | Drain
Report = (
    Started | Phase | Ready | Loaded | Listening | Linked | Pong
    | Probed | Flags | Fetched | Tried | HelperReply | Failed
)  # fmt: skip
