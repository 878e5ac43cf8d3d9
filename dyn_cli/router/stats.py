"""Statistics of each target: its load, its share of recent traffic, and its cache drift.

The router has no clock, so "recent" means the last 64 routing decisions per target. This window
adapts to the request rate by itself, and makes a replayed trace reproducible.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dyn_cli.core.routing import TargetLoad

_DECISIONS_PER_TARGET = 64
# A floor, so that a few requests on an idle cluster do not look like an unfair share.
_MIN_AVERAGE_REQUESTS = 4
_TOLERATED_DEVIATIONS = 2

_DRIFT_WINDOW_REQUESTS = 32
# Some error is normal: blocks can be evicted while their request waits in the engine's queue.
_DRIFT_TOLERATED_SHARE = 0.2


@dataclass(slots=True)
class TargetStats:
    """The inputs of a cost function that do not depend on the prompt, for one target."""

    capacity_tokens: int
    free_tokens: int
    """The part of the device cache that holds no block yet."""
    load: TargetLoad = field(default_factory=TargetLoad)
    """The load that this frontend has reserved."""
    other_load: TargetLoad = field(default_factory=TargetLoad)
    """The other frontends' load as last reported, plus an estimate of what they sent since."""
    recent_requests: int = 0
    recent_prefill_tokens: int = 0

    @property
    def total_load(self) -> TargetLoad:
        return self.load + self.other_load


class RecentAverages(NamedTuple):
    """Recent averages over all targets.

    Cost functions compare a target with these, so their weights have no unit and need no tuning.
    """

    prompt_tokens: float
    """Per request."""
    requests: float
    """Per target, with a margin for chance if there are several frontends."""
    turnover: float
    """Prefilled tokens per token of cache capacity, which is how fast caches are overwritten."""


class RoutingDecision(NamedTuple):
    """One prompt that was sent to a target."""

    target: TargetStats
    prompt_tokens: int
    prefill_tokens: int
    is_pinned: bool
    """Whether the request left the router no free choice.

    Such a request does not count towards its target's share of requests. Otherwise a client that
    pins a worker would drive other conversations away from their cached prefixes there.
    """


class DecisionHistory:
    """A sliding window of decisions, which keeps the `recent_*` fields of `TargetStats` current."""

    def __init__(self) -> None:
        self._decisions: deque[RoutingDecision] = deque()
        # Running sums over the window.
        self._requests = self._prompt_tokens = self._prefill_tokens = 0

    def record(self, decision: RoutingDecision, num_targets: int) -> None:
        self._decisions.append(decision)
        self._update_sums(decision, +1)
        while len(self._decisions) > _DECISIONS_PER_TARGET * num_targets:
            self._update_sums(self._decisions.popleft(), -1)

    def compute_averages(
        self, num_targets: int, capacity_tokens: int, num_frontends: int
    ) -> RecentAverages:
        """Return the averages. `requests` and `turnover` are never 0, so they can be divisors."""
        requests = max(self._requests / num_targets, _MIN_AVERAGE_REQUESTS)
        # One of several frontends sees a random sample of the requests, which is uneven even if
        # the whole is not. Only an excess beyond that chance is worth losing a cached prefix for.
        standard_deviation = math.sqrt(requests * (1 - 1 / num_frontends))
        return RecentAverages(
            prompt_tokens=self._prompt_tokens / (len(self._decisions) or 1),
            requests=requests + _TOLERATED_DEVIATIONS * standard_deviation,
            turnover=(self._prefill_tokens or 1) / (capacity_tokens or 1),
        )

    def _update_sums(self, decision: RoutingDecision, sign: int) -> None:
        if not decision.is_pinned:
            decision.target.recent_requests += sign
            self._requests += sign
        decision.target.recent_prefill_tokens += sign * decision.prefill_tokens
        self._prefill_tokens += sign * decision.prefill_tokens
        self._prompt_tokens += sign * decision.prompt_tokens


@dataclass(slots=True)
class DriftDetector:
    """Compares the cached tokens that the router predicted for a target with the engine's count.

    The target is *drifting* when, over a window of 32 requests, the errors add up to more than a
    fifth of the prompt tokens. The router's index is then wrong about that target's cache.
    """

    predicted_tokens: int = 0
    actual_tokens: int = 0
    is_drifting: bool = False
    _window_requests: int = 0
    _window_prompt_tokens: int = 0
    _window_error_tokens: int = 0

    def observe(self, prompt_tokens: int, plausible: range, predicted: int, actual: int) -> bool:
        """Record one request. Return True if the target has just started to drift.

        Only the distance from `actual` to the `plausible` range counts as an error.
        """
        self.predicted_tokens += predicted
        self.actual_tokens += actual
        self._window_requests += 1
        self._window_prompt_tokens += prompt_tokens
        self._window_error_tokens += max(plausible.start - actual, actual - plausible.stop, 0)
        if self._window_requests < _DRIFT_WINDOW_REQUESTS:
            return False
        was_drifting = self.is_drifting
        tolerated_tokens = _DRIFT_TOLERATED_SHARE * self._window_prompt_tokens
        self.is_drifting = self._window_error_tokens > tolerated_tokens
        self._window_requests = self._window_prompt_tokens = self._window_error_tokens = 0
        return self.is_drifting and not was_drifting
