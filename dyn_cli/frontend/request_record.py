"""What became of one HTTP request, for the request log and for its trace. It holds no text."""

import time
from dataclasses import dataclass, field
from typing import Literal

from dyn_cli.core.routing import RouteTarget

AttemptKind = Literal["generate", "prefill"]


@dataclass(slots=True)
class AttemptRecord:
    """One run of a sequence on one worker. All times are from `time.monotonic`."""

    target: RouteTarget
    kind: AttemptKind
    routing_started_at: float
    sent_at: float
    expected_cached_tokens: int
    first_output_at: float | None = None
    ended_at: float | None = None
    migration: str | None = None
    """Why the sequence has left this worker for another, if it has: `crash` or `drain`."""


@dataclass(slots=True)
class RequestRecord:
    """The facts that each stage of a request adds. All times are from `time.monotonic`."""

    operation: str | None = None
    """The kind of work, in OpenTelemetry's terms: `chat`, `embeddings` and so on."""
    model: str | None = None
    """The name that the client used, which may be an alias or a LoRA adapter."""
    metrics_model: str | None = None
    """The model's label in metrics, once a worker has produced output for the request."""
    preprocessed_at: float | None = None
    first_output_at: float | None = None
    attempts: list[AttemptRecord] = field(default_factory=list)
    """The attempts of the request's first sequence."""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reasons: list[str] = field(default_factory=list)
    error: str | None = None
    """The error's class. Its message may quote the request, so it is not kept."""
    param: str | None = None
    """The field that the error blames."""
    trace_headers: dict[str, str] = field(default_factory=dict)
    """The W3C trace context to hand to the engine, if tracing is on."""

    def add_usage(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> None:
        self.prompt_tokens = (self.prompt_tokens or 0) + prompt_tokens
        self.cached_tokens = (self.cached_tokens or 0) + cached_tokens
        self.completion_tokens = (self.completion_tokens or 0) + completion_tokens

    @property
    def queue_s(self) -> float | None:
        """The time for which the request waited in the frontend for a worker with room."""
        if self.preprocessed_at is None:
            return None
        left_at = self.attempts[0].routing_started_at if self.attempts else time.monotonic()
        return left_at - self.preprocessed_at
