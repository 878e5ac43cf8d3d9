"""Compares the cached tokens that the router expected of a target with those its engine found."""

from dataclasses import dataclass

_WINDOW_REQUESTS = 32
_TOLERATED_SHARE = (
    0.2  # of prompt tokens; a long queue lets some blocks go before their request runs
)


@dataclass(slots=True)
class DriftDetector:
    predicted_tokens: int = 0
    actual_tokens: int = 0
    drifting: bool = False
    _requests: int = 0
    _prompt_tokens: int = 0
    _wrong_tokens: int = 0

    def observe(self, prompt_tokens: int, plausible: range, predicted: int, actual: int) -> bool:
        """True at the moment when the two begin to drift apart."""
        self.predicted_tokens += predicted
        self.actual_tokens += actual
        self._requests += 1
        self._prompt_tokens += prompt_tokens
        self._wrong_tokens += max(plausible.start - actual, actual - plausible.stop, 0)
        if self._requests < _WINDOW_REQUESTS:
            return False
        was, self.drifting = (
            self.drifting,
            self._wrong_tokens > _TOLERATED_SHARE * self._prompt_tokens,
        )
        self._requests = self._prompt_tokens = self._wrong_tokens = 0
        return self.drifting and not was
