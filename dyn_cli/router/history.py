"""The router's latest decisions, which stand in for a clock."""

from collections import deque

from dyn_cli.router.policy import Standing, Usual

_DECISIONS_PER_TARGET = 64
_MIN_USUAL_REQUESTS = 4  # so that a few requests on an idle fleet count as no crowd


class History:
    def __init__(self) -> None:
        self._decisions: deque[tuple[Standing, int, int]] = deque()
        self._prompt_tokens = 0
        self._prefill_tokens = 0

    def record(
        self, target: Standing, prompt_tokens: int, prefill_tokens: int, targets: int
    ) -> None:
        self._decisions.append(decision := (target, prompt_tokens, prefill_tokens))
        self._count(1, *decision)
        while len(self._decisions) > _DECISIONS_PER_TARGET * targets:
            self._count(-1, *self._decisions.popleft())

    def usual(self, targets: int, capacity_tokens: int) -> Usual:
        return Usual(
            prompt_tokens=self._prompt_tokens / (len(self._decisions) or 1),
            requests=max(len(self._decisions) / targets, _MIN_USUAL_REQUESTS),
            turnover=(self._prefill_tokens or 1) / (capacity_tokens or 1),
        )

    def _count(self, sign: int, target: Standing, prompt_tokens: int, prefill_tokens: int) -> None:
        target.recent_requests += sign
        target.recent_prefill_tokens += sign * prefill_tokens
        self._prompt_tokens += sign * prompt_tokens
        self._prefill_tokens += sign * prefill_tokens
