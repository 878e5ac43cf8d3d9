"""The work that frontends have booked on a target."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct


class TargetLoad(Struct, array_like=True):
    """Work that was sent to a target and has not been seen to finish."""

    requests: int = 0
    prefill_tokens: int = 0
    """Uncached prompt tokens of the requests that have had no output yet."""
    context_tokens: int = 0
    """Prompt tokens of all open requests, which every decode step attends to."""

    def __add__(self, other: "TargetLoad") -> "TargetLoad":
        return TargetLoad(
            self.requests + other.requests,
            self.prefill_tokens + other.prefill_tokens,
            self.context_tokens + other.context_tokens,
        )


class LoadReservation:
    """One sequence's share of a load. Both steps may be repeated."""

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

    def prefilled(self) -> None:
        self._load.prefill_tokens -= self.prefill_tokens
        self.prefill_tokens = 0

    def release(self) -> None:
        if on_release := self._on_release:
            self._on_release = None
            self.prefilled()
            self._load.requests -= 1
            self._load.context_tokens -= self._context_tokens
            on_release()


class RouteTarget(NamedTuple):
    """One data-parallel rank of one worker. An engine without ranks has rank 0."""

    worker: str
    dp_rank: int
