"""The records from which dyn decides how many workers a model needs."""

import re
from typing import NamedTuple, Self

from msgspec import Struct

MAX_WORKERS = 1024
_RANGE = re.compile(r"([0-9]{1,4})\s*(?:\.\.\.?|-|:)\s*([0-9]{1,4})")


class WorkerRange(NamedTuple):
    """The fewest and the most workers that a pool may have. Equal numbers turn autoscaling off."""

    low: int
    high: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `4` or `1..8`, or raise `ValueError`."""
        match = _RANGE.fullmatch(text.strip())
        try:
            low, high = map(float, match.groups() if match else (text, text))
        except ValueError:
            low = high = -1
        if not (0 <= low <= high and 1 <= high <= MAX_WORKERS and high.is_integer()):
            raise ValueError(
                f"must be a whole number from 1 to {MAX_WORKERS}, or a range such as 1..8 or 0..4"
            )
        return cls(int(low), int(high))

    @property
    def is_fixed(self) -> bool:
        return self.low == self.high

    def __str__(self) -> str:
        return str(self.low) if self.is_fixed else f"{self.low}..{self.high}"


class ModelDemand(Struct, frozen=True, kw_only=True):
    """The load on one model. Each of the four terms is a number of fully used workers.

    The terms are sums over requests, so silence is 0, and the frontends' shares can be added up.
    """

    prefill: float = 0
    """The recent rate of uncached prompt tokens, over the rate at which a worker prefills."""
    memory: float = 0
    """The tokens of the running requests, over the size of a worker's KV cache."""
    sequences: float = 0
    """The running requests, over the most that a worker runs at once."""
    backlog: float = 0
    """The further workers that would clear the waiting requests in about a minute."""
    open_requests: int = 0
    idle_s: float = 0
    """The time since a request was last open."""

    def __add__(self, other: "ModelDemand") -> "ModelDemand":
        return ModelDemand(
            prefill=self.prefill + other.prefill,
            memory=self.memory + other.memory,
            sequences=self.sequences + other.sequences,
            backlog=self.backlog + other.backlog,
            open_requests=self.open_requests + other.open_requests,
            idle_s=min(self.idle_s, other.idle_s),
        )


class PrefillMeter:
    """Measures a worker's prefill rate: tokens computed, over the time that any were pending."""

    MIN_TOKENS = 256
    """A shorter prompt's time is mostly the fixed cost of a step, so it is not measured."""

    _DECAY = 0.98

    def __init__(self) -> None:
        self.tokens_per_s = 0.0
        """The rate so far, or 0 until a prompt has been measured."""
        self._num_pending = 0
        self._counted_until_s = self._tokens = self._seconds = 0.0

    def begin(self, now_s: float) -> None:
        if not self._num_pending:
            self._counted_until_s = now_s
        self._num_pending += 1

    def end(self, now_s: float, computed_tokens: int) -> None:
        """Record a prompt's first output, or with 0 tokens, that it was aborted."""
        self._num_pending -= 1
        if computed_tokens:
            self._tokens = self._tokens * self._DECAY + computed_tokens
            self._seconds = self._seconds * self._DECAY + now_s - self._counted_until_s
            self._counted_until_s = now_s
            self.tokens_per_s = self._tokens / max(self._seconds, 1e-6)
