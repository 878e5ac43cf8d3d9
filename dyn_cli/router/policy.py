"""Cost and pick, as pure functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dyn_cli.core.routing import TargetLoad

# The weights of `kv_cost`, against one token that waits for prefill ahead of the prompt.
_OWN_PREFILL = 2  # it delays this request, and about as many again that queue or decode behind it
_PUSHED_OUT = 0.5  # not all that is evicted would have been asked for again
_CONTEXT = 0.05  # attending to a token is far cheaper than computing it
_FAIR_SHARE = 1.1
_CROWDING = 12  # so that near 1.3 times its share, even a fully cached prompt goes elsewhere


@dataclass(slots=True)
class TargetStats:
    """All that a policy knows of a target, apart from what it holds of the prompt."""

    capacity_tokens: int
    free_tokens: int
    """Room in its cache that holds nothing yet."""
    load: TargetLoad = field(default_factory=TargetLoad)
    others: TargetLoad = field(default_factory=TargetLoad)
    """Other frontends' load as last reported, plus a guess at what they have sent since."""
    recent_requests: int = 0
    recent_prefill_tokens: int = 0


class RecentAverages(NamedTuple):
    """Recent averages over all targets. With these the weights need no unit and no tuning."""

    prompt_tokens: float
    requests: float
    turnover: float
    """Prefill per token of cache."""


Cost = Callable[[float, TargetStats, RecentAverages], float]
"""Its first argument is the prefill that the prompt would need on that target."""


def kv_cost(prefill_tokens: float, target: TargetStats, usual: RecentAverages) -> float:
    """In tokens of prefill."""
    own, others = target.load, target.others
    cost = (
        _OWN_PREFILL * prefill_tokens
        + (own.prefill_tokens + others.prefill_tokens)
        + _CONTEXT * (own.context_tokens + others.context_tokens)
    )
    # The faster a cache turns over, the younger are the blocks that it would lose.
    if (pushed_out := prefill_tokens - target.free_tokens) > 0 and target.capacity_tokens:
        turnover = target.recent_prefill_tokens / target.capacity_tokens
        cost += _PUSHED_OUT * pushed_out * turnover / usual.turnover
    # This spreads a popular prefix. An idle target crowds nobody, so a lone user stays put.
    excess = target.recent_requests / usual.requests - _FAIR_SHARE
    if excess > 0 and (own.requests or others.requests):
        cost += _CROWDING * excess * usual.prompt_tokens
    return cost


class RoutingPolicy(NamedTuple):
    cost: Cost
    random_ties: bool = False


POLICIES = {
    "kv": RoutingPolicy(kv_cost),
    "round-robin": RoutingPolicy(lambda *_: 0),
    "least-loaded": RoutingPolicy(
        lambda _, target, __: target.load.requests + target.others.requests
    ),
    "random": RoutingPolicy(lambda *_: 0, random_ties=True),
}


def pick(costs: Sequence[float], turn: Callable[[int], float]) -> int:
    """The position of the lowest cost, and among equals that of the lowest turn."""
    lowest = min(costs)
    return min((n for n, cost in enumerate(costs) if cost == lowest), key=turn)
