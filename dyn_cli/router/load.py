"""The work that this frontend has sent to a target and not yet seen finish."""

from dataclasses import dataclass


@dataclass(slots=True)
class Load:
    requests: int = 0
    prefill_tokens: int = 0
    """Uncached prompt tokens of the requests that have had no output yet."""
    context_tokens: int = 0
    """Prompt tokens of all open requests, which every decode step attends to."""
    last_turn: int = 0
    """The router's count of decisions when it last picked this target."""


class Booking:
    """One sequence's share of a load. Both steps may be repeated."""

    def __init__(self, load: Load, prefill_tokens: int, context_tokens: int) -> None:
        self._load = load
        self._prefill_tokens = prefill_tokens
        self._context_tokens = context_tokens
        self._open = True
        load.requests += 1
        load.prefill_tokens += prefill_tokens
        load.context_tokens += context_tokens

    def prefilled(self) -> None:
        self._load.prefill_tokens -= self._prefill_tokens
        self._prefill_tokens = 0

    def release(self) -> None:
        if self._open:
            self._open = False
            self.prefilled()
            self._load.requests -= 1
            self._load.context_tokens -= self._context_tokens
