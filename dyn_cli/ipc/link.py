"""What a frontend and a worker say on their link, one ordered connection.

The worker opens with `Hello`. Records may gain optional fields without a new protocol version.
"""

from msgspec import Struct

from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.engine import EngineInfo, RankLoad
from dyn_cli.core.errors import Failure, LinkError, RequestError
from dyn_cli.core.metrics import Family
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Delta, Logprob, Request
from dyn_cli.core.routing import Load
from dyn_cli.ipc.control import ServeModel

PROTOCOL_VERSION = 1


class Generate(Struct, frozen=True, tag=True):
    stream: int
    """The frontend's number for this sequence on this link."""
    request: Request
    prefill_tokens: int = 0
    """As the frontend booked them, for the worker to tell the other frontends."""
    sent: Delta | None = None
    """What the frontend already has of the answer, if it began on another worker."""


class Abort(Struct, frozen=True, tag=True):
    stream: int


class AskMetrics(Struct, frozen=True, tag=True):
    """The worker answers `EngineMetrics`."""


class EngineMetrics(Struct, frozen=True, tag=True):
    families: list[Family]


class AskModel(Struct, frozen=True, tag=True):
    """The worker answers `ModelFiles`."""


class ModelFiles(Struct, frozen=True, tag=True):
    """All that a frontend on another host needs to preprocess."""

    model: ServeModel
    files: dict[str, bytes]


class Refusal(Struct, frozen=True, tag=True):
    """The worker's last word on a link that it closes."""

    reason: str

    def error(self) -> LinkError:
        return LinkError(f"the worker refuses it: {self.reason}")


class Hello(Struct, frozen=True, tag=True, kw_only=True):
    protocol_version: int
    worker: str
    pid: int
    card: ModelCard
    engine: EngineInfo
    cached: list[list[CacheEvent]]
    """For each rank, the events that rebuild its cache as it is now."""


class Scores(Struct, frozen=True, array_like=True):
    tokens: list[Logprob]
    prompt: list[Logprob]
    spellings: dict[int, bytes]
    """Of every token that those two name, and of the prompt's first."""


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    stream: int
    delta: Delta | None
    cached_tokens: int = 0
    failure: Failure | None = None
    """In place of a delta. It ends the sequence."""
    scores: Scores | None = None

    @classmethod
    def failed(cls, stream: int, error: RequestError) -> "Output":
        return cls(stream, None, failure=Failure.of(error))


class Outputs(Struct, frozen=True, tag=True):
    """Everything that one engine step produced."""

    outputs: list[Output]


class CacheUpdate(Struct, frozen=True, tag=True):
    dp_rank: int
    events: list[CacheEvent]


class Heartbeat(Struct, frozen=True, tag=True):
    load: list[RankLoad]
    others: list[Load]
    """For each rank, what the other frontends have booked."""
    other_frontends: int


class Leaving(Struct, frozen=True, tag=True):
    """The worker wants nothing new, and exits once its sequences have finished or moved."""


ToWorker = Generate | Abort | AskMetrics | AskModel
ToFrontend = (
    Hello | Outputs | CacheUpdate | Heartbeat | EngineMetrics | ModelFiles | Leaving | Refusal
)
