"""Messages on the control socket, the private socket pair between a parent and its child.

The parent first sends the child's job. The job travels here instead of on the command line, which
every user of the machine can read. After that, the parent sends a `ControlCommand` and the child
sends a `ChildReport` whenever it needs to.
"""

import re
from typing import Any, Literal

from msgspec import Struct

from dyn_cli.core.backend import Probe
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ErrorInfo
from dyn_cli.core.kv_transfer import WorkerRole
from dyn_cli.core.media import MediaAccess
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import ProcessorChoice
from dyn_cli.core.revision import ModelRevision
from dyn_cli.ipc.helper import HelperJob, HelperReply

LogLevel = Literal["info", "warning", "error"]

_LEVEL_PREFIXES: dict[LogLevel | None, str] = {"warning": "Warning: ", "error": "Error: "}
_LEVEL_WORD = re.compile(r"^(Warning|Error):|\b(WARNING|ERROR)\b")


class HelperPoolSpec(Struct, frozen=True, kw_only=True):
    """The helper processes in which a frontend runs the engine's or the user's preprocessor."""

    job: HelperJob
    python: str
    count: int
    startup_timeout_s: float


class ModelSpec(Struct, frozen=True, tag="ServeModel", kw_only=True):
    """Everything that a frontend needs to serve one model.

    As a command, this makes the frontend load the model's preprocessor, replacing any model of the
    same name, and reply with `ModelLoaded`.
    """

    card: ModelCard
    preprocessor: ProcessorChoice
    postprocessor: ProcessorChoice
    helpers: HelperPoolSpec | None
    stop_in_reasoning: bool
    allow_auto_truncate: bool = False
    media_access: MediaAccess = MediaAccess()


class ModelLoaded(Struct, frozen=True, tag="Loaded"):
    """A frontend's reply to `ModelSpec`."""

    failure: ErrorInfo | None = None


class DropModel(Struct, frozen=True, tag=True):
    """A command that makes a frontend stop serving a model."""

    name: str


class SetDefaultModel(Struct, frozen=True, tag="PutFirst"):
    """A command that chooses the model for requests without a `model` field."""

    name: str


class WorkerUpdate(Struct, frozen=True, tag=True, kw_only=True):
    """A worker's current state, as sent to frontends and stored in etcd.

    A frontend replies with `WorkerLinked` once it can route requests to a `listening` worker.
    """

    id: str
    model: str
    pool: str
    address: str
    state: Literal["starting", "listening", "dead", "parked", "removed", "unlisted"]
    """A `dead` worker will be restarted. A `parked` one crashed too often to wait for.

    An `unlisted` worker has disappeared from etcd. That may be etcd's fault, so a frontend keeps
    using the worker until its link goes down.
    """
    restarts: int = 0
    engine: EngineInfo | None = None
    """The engine's limits at its last start, so that requests can be validated while it is down."""
    was_killed: bool = False
    """Whether the worker's last process to exit got SIGKILL, which mostly comes from outside."""
    startup_s: float = 0
    """How long the worker's last process took to start."""
    role: WorkerRole = "both"
    leader_address: str = ""
    """Where a worker with `--nnodes` waits for its followers, if they look for it in etcd."""


class ModelOnDemand(Struct, frozen=True, tag=True):
    """A command that tells a frontend whether a model may have no worker and still be served."""

    name: str
    engine: EngineInfo | None
    """What to validate requests with while there is no worker, or None for an ordinary model."""
    failure: str | None = None
    """Why the last attempt to load the model failed. Requests fail until the next may begin."""


class WorkerWanted(Struct, frozen=True, tag=True):
    """A frontend's report that a request has begun to wait for a model that has no worker."""


class PauseModel(Struct, frozen=True, tag=True):
    """A command that makes a model's new requests wait before they are tokenized, or go on."""

    name: str
    is_paused: bool


class ApplyRevision(Struct, frozen=True, tag=True):
    """A command that gives a worker other weights or adapters. It replies `RevisionApplied`."""

    revision: ModelRevision


class RevisionApplied(Struct, frozen=True, tag=True):
    """A worker's reply to `ApplyRevision`. After a failure, it serves what it served before."""

    failure: ErrorInfo | None = None


class Sleep(Struct, frozen=True, tag=True):
    """A command that makes a worker drain and free its GPUs. It replies `Asleep`."""


class Asleep(Struct, frozen=True, tag=True):
    """A worker's reply to `Sleep`."""


class Wake(Struct, frozen=True, tag=True):
    """A command that makes a sleeping worker serve again. It replies `WorkerListening`."""

    revision: ModelRevision


class StartAccepting(Struct, frozen=True, tag="Accept"):
    """A command that lets a frontend accept connections, sent after all models and workers."""


class FrontendAdded(Struct, frozen=True, tag=True):
    """A command that tells a frontend of a new sibling, which should get some of its clients."""

    address: str


class Ping(Struct, frozen=True, tag=True):
    """A liveness check, to which the child's event loop replies with `Pong`."""


class Pong(Struct, frozen=True, tag=True):
    """The reply to `Ping`."""


class Drain(Struct, frozen=True, tag=True):
    """A command that makes the child finish its open requests and exit.

    This is a message instead of a signal because engines replace signal handlers.
    """


class LogMessage(Struct, frozen=True, tag=True):
    """One log record, or one line of a process's raw output."""

    text: str
    level: LogLevel | None = None
    """None for raw output, such as an engine's own log lines."""
    fields: dict[str, str | int | float] = {}
    """The values in the text, by name, which a JSON log repeats as keys."""

    def format(self) -> str:
        """Return the text behind `Warning: ` or `Error: `. Raw output stays as it is."""
        return _LEVEL_PREFIXES.get(self.level, "") + self.text

    def resolve_level(self) -> LogLevel:
        """Return the level. Raw output is classified by its own WARNING or ERROR word."""
        if self.level:
            return self.level
        word = _LEVEL_WORD.search(self.text)
        if word is None:
            return "info"
        return "warning" if word[0].startswith("W") else "error"


class StartupPhase(Struct, frozen=True, tag="Phase"):
    """The step that a starting process is at, with its progress if the step is a download."""

    name: str
    done_bytes: int = 0
    total_bytes: int = 0


class HelperReady(Struct, frozen=True, tag="Ready"):
    """A helper process's report that it can take requests."""


class ProcessStarted(Struct, frozen=True, tag="Started"):
    """Every child's first report. Without it, the parent would know only the reaper's pid."""

    pid: int


class WorkerListening(Struct, frozen=True, tag="Listening"):
    """A worker's report that its engine has loaded and that frontends can connect."""

    address: str
    engine: EngineInfo
    """The info as it is at launch, before any `ModelRevision`."""


class WorkerLinked(Struct, frozen=True, tag="Linked"):
    """A frontend's report that it can route requests to a worker."""

    worker: str


class ProbeResult(Struct, frozen=True, tag="Probed"):
    """The result of running the engine's argument parser."""

    probe: Probe


class EngineFlagsHelp(Struct, frozen=True, tag="Flags"):
    """The help text for an engine's own flags."""

    text: str


class DownloadResult(Struct, frozen=True, tag="Fetched"):
    """The local directory that holds a downloaded model."""

    directory: str


class ParityResults(Struct, frozen=True, tag="Tried"):
    """The output of the engine's processors for each case of `dyn check`, in order."""

    outcomes: list[dict[str, Any]]


class ProcessFailed(Struct, frozen=True, tag="Failed"):
    """A child's last report: the error that ends it."""

    failure: ErrorInfo


ControlCommand = (
    ModelSpec | DropModel | SetDefaultModel | WorkerUpdate | StartAccepting | FrontendAdded | Ping
    | Drain | ModelOnDemand | PauseModel | ApplyRevision | Sleep | Wake
)  # fmt: skip
ChildReport = (
    ProcessStarted | StartupPhase | HelperReady | ModelLoaded | WorkerListening | WorkerLinked
    | Pong | ProbeResult | EngineFlagsHelp | DownloadResult | ParityResults | HelperReply
    | LogMessage | ProcessFailed | WorkerWanted | RevisionApplied | Asleep
)  # fmt: skip
