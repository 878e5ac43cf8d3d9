"""What the launcher and a child say on their private socket pair.

The child's job comes first. It travels here and not in the command line, which every user of the
machine can read.
"""

from typing import Any, Literal

from msgspec import Struct

from dyn_cli.core.backend import Probe
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ErrorInfo
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import ProcessorChoice
from dyn_cli.ipc.helper import HelperJob, HelperReply


class HelperPoolSpec(Struct, frozen=True, kw_only=True):
    job: HelperJob
    python: str
    count: int
    startup_timeout_s: float


class ModelSpec(Struct, frozen=True, tag="ServeModel", kw_only=True):
    """Tells the frontend to load a model's preprocessor, in the place of any that has its name.

    It answers `ModelLoaded`.
    """

    card: ModelCard
    preprocessor: ProcessorChoice
    postprocessor: ProcessorChoice
    helpers: HelperPoolSpec | None
    stop_in_reasoning: bool
    allow_auto_truncate: bool = False


class ModelLoaded(Struct, frozen=True, tag="Loaded"):
    failure: ErrorInfo | None = None


class DropModel(Struct, frozen=True, tag=True):
    name: str


class SetDefaultModel(Struct, frozen=True, tag="PutFirst"):
    """This model gets the requests that name none."""

    name: str


class WorkerUpdate(Struct, frozen=True, tag=True, kw_only=True):
    """Tells the frontend of a worker. It answers `WorkerLinked` once a `listening` one can serve."""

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


class StartAccepting(Struct, frozen=True, tag="Accept"):
    """The frontend has been told all that there is so far, and may take connections."""


class Ping(Struct, frozen=True, tag=True):
    """The child's event loop answers `Pong`."""


class Pong(Struct, frozen=True, tag=True):
    pass


class Drain(Struct, frozen=True, tag=True):
    """Finish what is open, then exit. A message, since engines replace signal handlers."""


class StartupPhase(Struct, frozen=True, tag="Phase"):
    name: str
    done_bytes: int = 0
    total_bytes: int = 0


class HelperReady(Struct, frozen=True, tag="Ready"):
    pass


class ProcessStarted(Struct, frozen=True, tag="Started"):
    """Every child's first report. Its parent knows only the keeper's pid."""

    pid: int


class WorkerListening(Struct, frozen=True, tag="Listening"):
    address: str
    engine: EngineInfo


class WorkerLinked(Struct, frozen=True, tag="Linked"):
    worker: str


class ProbeResult(Struct, frozen=True, tag="Probed"):
    probe: Probe


class EngineFlagsHelp(Struct, frozen=True, tag="Flags"):
    text: str


class DownloadResult(Struct, frozen=True, tag="Fetched"):
    folder: str


class ParityResults(Struct, frozen=True, tag="Tried"):
    outcomes: list[dict[str, Any]]


class ProcessFailed(Struct, frozen=True, tag="Failed"):
    failure: ErrorInfo


ControlCommand = (
    ModelSpec | DropModel | SetDefaultModel | WorkerUpdate | StartAccepting | Ping | Drain
)
ChildReport = (
    ProcessStarted | StartupPhase | HelperReady | ModelLoaded | WorkerListening | WorkerLinked | Pong
    | ProbeResult | EngineFlagsHelp | DownloadResult | ParityResults | HelperReply | ProcessFailed
)  # fmt: skip
