"""Routing targets, and the load that frontends have sent to them."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct


class TargetLoad(Struct, array_like=True):
    """The work that was sent to a target and has not finished yet."""

    requests: int = 0
    prefill_tokens: int = 0
    """The uncached prompt tokens of the requests that have produced no output yet."""
    context_tokens: int = 0
    """The prompt tokens of all open requests, which every decode step attends to."""

    def __add__(self, other: "TargetLoad") -> "TargetLoad":
        return TargetLoad(
            self.requests + other.requests,
            self.prefill_tokens + other.prefill_tokens,
            self.context_tokens + other.context_tokens,
        )


class LoadReservation:
    """One sequence's share of a `TargetLoad`, which is added to that load until it is released."""

    def __init__(
        self,
        load: TargetLoad,
        prefill_tokens: int,
        context_tokens: int,
        on_release: Callable[[], None] = lambda: None,
    ) -> None:
        self._load = load
        self.prefill_tokens = prefill_tokens
        self._context_tokens = context_tokens
        self._on_release: Callable[[], None] | None = on_release
        load.requests += 1
        load.prefill_tokens += prefill_tokens
        load.context_tokens += context_tokens

    def finish_prefill(self) -> None:
        """Remove the sequence's prefill from the load. Calling this again has no effect."""
        self._load.prefill_tokens -= self.prefill_tokens
        self.prefill_tokens = 0

    def release(self) -> None:
        """Remove the whole sequence from the load. Calling this again has no effect."""
        on_release = self._on_release
        if on_release:
            self._on_release = None
            self.finish_prefill()
            self._load.requests -= 1
            self._load.context_tokens -= self._context_tokens
            on_release()


class RouteTarget(NamedTuple):
    """One data-parallel rank of one worker. An engine without data parallelism has only rank 0."""

    worker: str
    dp_rank: int
