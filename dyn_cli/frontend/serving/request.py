"""The request that every API is parsed into, and the facts that accompany it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field

from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.media import MediaItem, MediaSpan
from dyn_cli.core.packed import PackedTokens
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import Decoding, Request
from dyn_cli.core.revision import RequestVersion
from dyn_cli.frontend.media.loader import MediaLoader
from dyn_cli.frontend.memory_budget import MemoryReservation
from dyn_cli.frontend.request_record import RequestRecord
from dyn_cli.frontend.serving.truncation import PromptTruncation
from dyn_cli.frontend.validation import FieldNames

_LAUNCH_VERSION = RequestVersion()


class RoutingPin(Struct, frozen=True):
    """The worker or data-parallel rank that a client demands, in the request's `dyn` field."""

    worker: str | None = None
    dp_rank: int | None = None


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """A client's request for `n` sequences from each of its prompts, independent of its API."""

    model: str | None
    adapter: str | None = None
    """The LoRA adapter, if the request names one in a field of its own and not as its model."""
    sources: Sequence[Chat | Text | Prompt]
    """The prompts, each as a conversation, as text or as token ids."""
    recording: MediaItem | None = None
    """The audio to transcribe, for a request whose one source is Whisper's prompt."""
    truncation: PromptTruncation | None = None
    n: int = 1
    sampling: Mapping[str, Any] = {}
    """The `Sampling` fields that the client set, to be validated with the model's defaults."""
    default_max_tokens: int | None = None
    """The API's own default. Without one, a sequence may fill the context."""
    clamp_max_tokens: bool = False
    """Whether a `max_tokens` that exceeds the context is lowered instead of rejected."""
    decoding: Decoding = Decoding()
    stop_in_reasoning: bool | None = None
    """Whether stop strings match inside reasoning, or None for the server's setting."""
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    """Whether the response has the model's reasoning. Usage counts it either way."""
    repeats_logprobs: bool = False
    """Whether a stream's last event has all logprobs again, so that they stay in memory."""
    shows_each_token: bool = False
    """Whether the response has each token's own text, so that outputs must not be merged."""
    cache_salt: str | None = None
    structured_outputs: StructuredOutputs | None = None
    parallel_tool_calls: bool = True
    pin: RoutingPin = RoutingPin()
    backend_options: Mapping[str, Any] = {}
    """Options that only one backend understands, by the backend's name."""
    field_names: FieldNames = field(default_factory=FieldNames)
    """The client's names for its fields, for use in errors."""

    @property
    def num_sequences(self) -> int:
        return len(self.sources) * self.n


class PreparedSequence(Struct, frozen=True):
    """One choice of a request, tokenized and validated."""

    request: Request
    """The request for the worker, with `token_ids` only if it has media. Those are unexpanded."""
    prompt_ids: PackedTokens
    may_merge_outputs: bool = False
    media_spans: Sequence[MediaSpan] = ()
    expands_media: bool = False
    """Whether this only asks a worker for the expansion of the request's one item."""


@dataclass(slots=True)
class RequestContext:
    """A request's id, size and timings. The times are from `time.monotonic`."""

    id: str
    body_bytes: int
    """The size of the request as sent, from which the cost of tokenizing it is estimated."""
    arrived_at: float
    api_key_index: int
    memory: MemoryReservation
    record: RequestRecord = dataclasses.field(default_factory=RequestRecord)
    first_output_at: float | None = None
    finished_at: float | None = None
    has_several_sequences: bool = False
    version: RequestVersion = _LAUNCH_VERSION
    """The version of the weights and of the adapter on which a sequence last started."""
    media_loader: MediaLoader | None = None
    """The request's media so far, since one request may tokenize its conversation many times."""
