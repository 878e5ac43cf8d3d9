"""The messages on a link, which is the one ordered connection between a frontend and a worker.

The worker opens with `WorkerHello`. Records may gain optional fields without a new protocol
version.
"""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.engine import EngineInfo, RankLoad
from dyn_cli.core.errors import ErrorInfo, LinkError, RequestError
from dyn_cli.core.kv_transfer import KvTransfer
from dyn_cli.core.metrics import MetricFamily
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.packed import pack_tokens
from dyn_cli.core.request import Delta, Logprob, Request
from dyn_cli.core.routing import TargetLoad
from dyn_cli.ipc.control import ModelSpec

PROTOCOL_VERSION = 1

LinkExtension = Literal["packed_prompt", "merging", "cache_reset"]
"""A part of the protocol that a frontend may use only if the worker's `WorkerHello` lists it."""

ResetOutcome = Literal["reset", "busy", "unsupported"]

IsolationState = Literal["waiting", "started", "isolated"]
"""Whether a worker holds a sequence back from its engine, or started it with others or alone."""


class GenerateRequest(Struct, frozen=True, tag="Generate"):
    """The frontend's request to generate one sequence."""

    stream_id: int = field(name="stream")
    """The frontend's number for this sequence on this link."""
    request: Request
    prefill_tokens: int = 0
    """The prompt tokens that the router expects to miss the cache. Other frontends are told."""
    emitted: Delta | None = field(default=None, name="sent")
    """The output that the frontend already has, if the sequence migrated from another worker."""
    is_suspect: bool = False
    """Whether the sequence may have crashed other workers, and must start apart from others."""
    packed_prompt: bytes = b""
    """The prompt as the bytes of `PackedTokens`, which replace `request.token_ids`."""
    may_merge: bool = False
    """Whether `MergeOutputs` applies to this sequence."""
    expands_media: bool = False
    """Whether to return the `MediaExpansion` of the request's one item, instead of generating."""
    transfer: KvTransfer | None = None

    def unpack_prompt(self) -> "GenerateRequest":
        """Return this message with the prompt in `request.token_ids`."""
        if not self.packed_prompt:
            return self
        request = replace(self.request, token_ids=pack_tokens(self.packed_prompt).tolist())
        return replace(self, request=request, packed_prompt=b"")


class AbortRequest(Struct, frozen=True, tag="Abort"):
    """The frontend's request to stop generating a sequence."""

    stream_id: int = field(name="stream")


class MergeOutputs(Struct, frozen=True, tag=True):
    """A busy frontend's request to get each sequence's tokens in fewer outputs.

    A sequence's first output and its last never wait.
    """

    max_delay_s: float
    """How long an output may wait for the next ones. 0 ends the merging."""


class MetricsRequest(Struct, frozen=True, tag="AskMetrics"):
    """A request for the engine's own metrics. The worker replies with `EngineMetrics`."""


class EngineMetrics(Struct, frozen=True, tag=True):
    """The engine's own Prometheus metrics."""

    families: list[MetricFamily]


class ResetCache(Struct, frozen=True, tag=True):
    """A request to empty the engine's prefix cache. The worker replies with `CacheReset`."""


class CacheReset(Struct, frozen=True, tag=True):
    """The result of `ResetCache`. Every frontend has been sent the cache events before it."""

    outcome: ResetOutcome


class ModelFilesRequest(Struct, frozen=True, tag="AskModel"):
    """A request for the model's small files. The worker replies with `ModelFiles`."""


class ModelFiles(Struct, frozen=True, tag=True):
    """The settings and files that a frontend on another host needs to preprocess requests."""

    model: ModelSpec
    files: dict[str, bytes]


class LinkRejected(Struct, frozen=True, tag="Refusal"):
    """The worker's reason for closing the link, sent as its last message."""

    reason: str

    def to_error(self) -> LinkError:
        return LinkError(f"the worker rejected the connection: {self.reason}")


class WorkerHello(Struct, frozen=True, tag="Hello", kw_only=True):
    """The worker's first message, which describes its model, its engine and its KV caches."""

    protocol_version: int
    worker: str
    pid: int
    card: ModelCard
    engine: EngineInfo
    cached: list[list[CacheEvent]]
    """The events that rebuild the current contents of the KV cache, one list for each rank."""
    extensions: frozenset[str] = frozenset()
    """The `LinkExtension` values that the worker understands. Older releases have none."""


class OutputLogprobs(Struct, frozen=True, array_like=True):
    """The logprobs that belong to one `SequenceOutput`."""

    tokens: list[Logprob]
    prompt: list[Logprob]
    token_bytes: dict[int, bytes]
    """The bytes of every token that the logprobs name, and of the prompt's first token."""


class SequenceOutput(Struct, array_like=True, omit_defaults=True, gc=False):
    """The next delta of one sequence, or the error that ends the sequence."""

    stream_id: int
    delta: Delta | None
    cached_tokens: int = 0
    failure: ErrorInfo | None = None
    """The error, which is sent in place of a delta."""
    logprobs: OutputLogprobs | None = None
    reasoning_end: int = 0
    """The number of generated tokens at which the delta's reasoning ends, or 0 for all so far."""
    result: bytes = b""
    """What a request that generates nothing returns: floats, a `MediaExpansion` or a handoff."""

    @classmethod
    def from_error(cls, stream_id: int, error: RequestError) -> "SequenceOutput":
        return cls(stream_id, None, failure=ErrorInfo.from_error(error))


class StepOutputs(Struct, frozen=True, tag="Outputs", omit_defaults=True):
    """The outputs of all sequences from one engine step."""

    outputs: list[SequenceOutput]
    isolation: tuple[int, IsolationState] | None = None
    """A stream and its new state. It is no message of its own, so that older releases skip it."""


class CacheUpdate(Struct, frozen=True, tag=True):
    """The newest KV cache events of one rank."""

    dp_rank: int
    events: list[CacheEvent]


class Heartbeat(Struct, frozen=True, tag=True):
    """The worker's periodic report of its load, which also shows that it is alive."""

    load: list[RankLoad]
    others: list[TargetLoad]
    """The load that the other frontends have reserved, for each rank."""
    other_frontends: int


class WorkerDraining(Struct, frozen=True, tag="Leaving"):
    """The worker accepts no new sequences, and exits once its own have finished or migrated."""


ToWorker = (
    GenerateRequest | AbortRequest | MergeOutputs | MetricsRequest | ModelFilesRequest | ResetCache
)
ToFrontend = (
    WorkerHello
    | StepOutputs
    | CacheUpdate
    | Heartbeat
    | EngineMetrics
    | ModelFiles
    | CacheReset
    | WorkerDraining
    | LinkRejected
)
