"""Cost and pick, as pure functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from dyn_cli.core.target import Target
from dyn_cli.router.load import Load

# A token that is already in a running sequence costs far less than one still to be prefilled.
_CONTEXT_WEIGHT = 0.1


@dataclass(frozen=True, slots=True)
class Quote:
    """What sending one prompt to one target would mean."""

    target: Target
    prompt_tokens: int
    cached_tokens: int
    load: Load

    @property
    def prefill_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def cost(self) -> float:
        """In tokens of prefill."""
        queued = self.load.prefill_tokens + _CONTEXT_WEIGHT * self.load.context_tokens
        return self.prefill_tokens + queued


Policy = Callable[[Sequence[Quote], Random], Quote]

# Ties go to the target that has waited longest for its turn.
POLICIES: dict[str, Policy] = {
    "kv": lambda quotes, _: min(quotes, key=lambda q: (q.cost, q.load.last_turn)),
    "round-robin": lambda quotes, _: min(quotes, key=lambda q: q.load.last_turn),
    "least-loaded": lambda quotes, _: min(
        quotes, key=lambda q: (q.load.requests, q.load.last_turn)
    ),
    "random": lambda quotes, random: random.choice(quotes),
}
