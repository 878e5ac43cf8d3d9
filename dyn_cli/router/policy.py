"""The policies of `--dyn-router`: pure functions that score one target, and pick among all.

The default policy, `kv`, measures cost in tokens of prefill, and adds up five terms:

    2    * the prompt's tokens that the target would have to compute
  + 1    * the tokens that already wait for prefill there
  + 0.05 * the prompt tokens of the requests in flight there
  + 0.5  * the cached tokens that the prompt would evict * the target's turnover / the average
  + 12   * the average prompt's tokens * (the target's recent requests / the average - 1.1)

The first term pulls a prompt towards its cached prefix. The next two push it away from busy
targets, the fourth towards caches that have room, and the last spreads a popular prefix over more
targets. Neither of the last two is ever negative. Use `dyn replay` to try other weights on a trace.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dyn_cli.router.stats import RecentAverages, TargetStats

# The weights are relative to one token that waits for prefill ahead of the prompt.
_PREFILL_WEIGHT = 2  # it delays this request, and about as much again for those behind it
_CONTEXT_WEIGHT = 0.05  # attending to a token is far cheaper than computing it
_EVICTION_WEIGHT = 0.5  # not every evicted token would have been needed again
_IMBALANCE_WEIGHT = 12  # near 1.3 times the average, even a fully cached prompt goes elsewhere
_TOLERATED_IMBALANCE = 1.1

CostFunction = Callable[[float, TargetStats, RecentAverages], float]
"""Scores one target. The first argument is the prefill that the prompt needs there, in tokens."""


class RoutingPolicy(NamedTuple):
    """A rule for scoring targets and breaking ties."""

    cost: CostFunction
    random_ties: bool = False
    """If false, a tie goes to the target that was picked longest ago."""
    min_cost_per_token: float = 0
    """A target costs at least this much for each token of prefill, whatever its load."""


def compute_kv_cost(prefill_tokens: float, target: TargetStats, average: RecentAverages) -> float:
    """Return the cost that this module's docstring describes."""
    own, others = target.load, target.other_load
    cost = (
        _PREFILL_WEIGHT * prefill_tokens
        + (own.prefill_tokens + others.prefill_tokens)
        + _CONTEXT_WEIGHT * (own.context_tokens + others.context_tokens)
    )
    evicted_tokens = prefill_tokens - target.free_tokens
    if evicted_tokens > 0 and target.capacity_tokens:
        # The faster a cache turns over, the more recently used are the blocks that it would evict.
        turnover = target.recent_prefill_tokens / target.capacity_tokens
        cost += _EVICTION_WEIGHT * evicted_tokens * turnover / average.turnover
    imbalance = target.recent_requests / average.requests - _TOLERATED_IMBALANCE
    # An idle target pays nothing here, so a single user's conversation stays on its cache.
    if imbalance > 0 and (own.requests or others.requests):
        cost += _IMBALANCE_WEIGHT * imbalance * average.prompt_tokens
    return cost


def _count_requests(_tokens: float, target: TargetStats, _average: RecentAverages) -> float:
    return target.load.requests + target.other_load.requests


def _score_equally(_tokens: float, _target: TargetStats, _average: RecentAverages) -> float:
    """Make every target tie, so that the tie-breaker alone decides."""
    return 0


POLICIES = {
    "kv": RoutingPolicy(compute_kv_cost, min_cost_per_token=_PREFILL_WEIGHT),
    "round-robin": RoutingPolicy(_score_equally),
    "least-loaded": RoutingPolicy(_count_requests),
    "random": RoutingPolicy(_score_equally, random_ties=True),
}


def pick_cheapest(costs: Sequence[float], tie_breaker: Callable[[int], float]) -> int:
    """Return the position of the lowest cost. Among equals, the lowest `tie_breaker` wins."""
    lowest = min(costs)
    return min((n for n, cost in enumerate(costs) if cost == lowest), key=tie_breaker)
