"""What a frontend and a worker say on their link, one ordered connection.

The worker opens with `WorkerHello`. Records may gain optional fields without a new protocol version.
"""

from msgspec import Struct

from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.engine import EngineInfo, RankLoad
from dyn_cli.core.errors import ErrorInfo, LinkError, RequestError
from dyn_cli.core.metrics import MetricFamily
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Delta, Logprob, Request
from dyn_cli.core.routing import TargetLoad
from dyn_cli.ipc.control import ModelSpec

PROTOCOL_VERSION = 1


class GenerateRequest(Struct, frozen=True, tag="Generate"):
    stream: int
    """The frontend's number for this sequence on this link."""
    request: Request
    prefill_tokens: int = 0
    """As the frontend booked them, for the worker to tell the other frontends."""
    sent: Delta | None = None
    """What the frontend already has of the answer, if it began on another worker."""


class AbortRequest(Struct, frozen=True, tag="Abort"):
    stream: int


class MetricsRequest(Struct, frozen=True, tag="AskMetrics"):
    """The worker answers `EngineMetrics`."""


class EngineMetrics(Struct, frozen=True, tag=True):
    families: list[MetricFamily]


class ModelFilesRequest(Struct, frozen=True, tag="AskModel"):
    """The worker answers `ModelFiles`."""


class ModelFiles(Struct, frozen=True, tag=True):
    """All that a frontend on another host needs to preprocess."""

    model: ModelSpec
    files: dict[str, bytes]


class LinkRejected(Struct, frozen=True, tag="Refusal"):
    """The worker's last word on a link that it closes."""

    reason: str

    def error(self) -> LinkError:
        return LinkError(f"the worker refuses it: {self.reason}")


class WorkerHello(Struct, frozen=True, tag="Hello", kw_only=True):
    protocol_version: int
    worker: str
    pid: int
    card: ModelCard
    engine: EngineInfo
    cached: list[list[CacheEvent]]
    """For each rank, the events that rebuild its cache as it is now."""


class OutputLogprobs(Struct, frozen=True, array_like=True):
    tokens: list[Logprob]
    prompt: list[Logprob]
    spellings: dict[int, bytes]
    """Of every token that those two name, and of the prompt's first."""


class SequenceOutput(Struct, array_like=True, omit_defaults=True, gc=False):
    stream: int
    delta: Delta | None
    cached_tokens: int = 0
    failure: ErrorInfo | None = None
    """In place of a delta. It ends the sequence."""
    scores: OutputLogprobs | None = None

    @classmethod
    def failed(cls, stream: int, error: RequestError) -> "SequenceOutput":
        return cls(stream, None, failure=ErrorInfo.of(error))


class StepOutputs(Struct, frozen=True, tag="Outputs"):
    """Everything that one engine step produced."""

    outputs: list[SequenceOutput]


class CacheUpdate(Struct, frozen=True, tag=True):
    dp_rank: int
    events: list[CacheEvent]


class Heartbeat(Struct, frozen=True, tag=True):
    load: list[RankLoad]
    others: list[TargetLoad]
    """For each rank, what the other frontends have booked."""
    other_frontends: int


class WorkerDraining(Struct, frozen=True, tag="Leaving"):
    """The worker wants nothing new, and exits once its sequences have finished or moved."""


ToWorker = GenerateRequest | AbortRequest | MetricsRequest | ModelFilesRequest
ToFrontend = (
    WorkerHello
    | StepOutputs
    | CacheUpdate
    | Heartbeat
    | EngineMetrics
    | ModelFiles
    | WorkerDraining
    | LinkRejected
)
