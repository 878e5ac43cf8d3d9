"""The router's latest decisions, which stand in for a clock."""

from collections import deque
from typing import NamedTuple

from dyn_cli.router.policy import RecentAverages, TargetStats

_DECISIONS_PER_TARGET = 64
_MIN_USUAL_REQUESTS = 4  # so that a few requests on an idle fleet count as no crowd


class RoutingDecision(NamedTuple):
    target: TargetStats
    prompt_tokens: int
    prefill_tokens: int
    free: bool
    """Whether there was a choice. Pinned requests must not drive others from their caches."""


class DecisionHistory:
    def __init__(self) -> None:
        self._decisions: deque[RoutingDecision] = deque()
        self._requests = self._prompt_tokens = self._prefill_tokens = 0

    def record(self, decision: RoutingDecision, targets: int) -> None:
        self._decisions.append(decision)
        self._count(decision, 1)
        while len(self._decisions) > _DECISIONS_PER_TARGET * targets:
            self._count(self._decisions.popleft(), -1)

    def usual(self, targets: int, capacity_tokens: int) -> RecentAverages:
        return RecentAverages(
            prompt_tokens=self._prompt_tokens / (len(self._decisions) or 1),
            requests=max(self._requests / targets, _MIN_USUAL_REQUESTS),
            turnover=(self._prefill_tokens or 1) / (capacity_tokens or 1),
        )

    def _count(self, decision: RoutingDecision, sign: int) -> None:
        decision.target.recent_requests += sign * decision.free
        decision.target.recent_prefill_tokens += sign * decision.prefill_tokens
        self._requests += sign * decision.free
        self._prompt_tokens += sign * decision.prompt_tokens
        self._prefill_tokens += sign * decision.prefill_tokens
