"""`KvRouter`, which tracks the caches and load of one model's targets and routes its prompts.

A frontend uses it like this for each prompt:

    targets = filter_targets(...)                   # filter
    candidate = router.choose(targets, token_ids)   # score and pick
    reservation = router.reserve(candidate)         # count the prompt as load on that target
    ...
    reservation.release()                           # however the request ends
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import NamedTuple

from dyn_cli.core.blocks import TIERS, BlockHash, CacheEvent, CacheIdentity, CacheTier
from dyn_cli.core.engine import CacheKnowledge
from dyn_cli.core.routing import LoadReservation, RouteTarget, TargetLoad
from dyn_cli.router.indexer import BlockSource, KvIndexer, PrefixMatch, TargetCache
from dyn_cli.router.policy import RoutingPolicy, pick_cheapest
from dyn_cli.router.prediction import SAMPLE_SPACING
from dyn_cli.router.prefix_index import iter_slots
from dyn_cli.router.stats import DecisionHistory, DriftDetector, RoutingDecision, TargetStats

# An engine's queue should never run dry, so a rank takes a little more than it can run at once.
_EXTRA_REQUEST_SHARE = 1 / 16
_PLAIN_TEXT = CacheIdentity()


@dataclass(frozen=True, slots=True)
class RouteCandidate:
    """One target's score for one prompt, with the cache hits that the router expects there."""

    target: RouteTarget
    prompt_tokens: int
    matched_tokens: Mapping[BlockSource, int]
    """How many leading tokens of the prompt each source has. A tier includes the faster tiers."""
    cost: float
    hashes: Sequence[BlockHash] = field(repr=False)
    """The prompt's block hashes, kept so that reserving does not compute them again."""
    peer: RouteTarget | None = None
    """The target from whose host tier to pull `matched_tokens["peer"]`."""

    @property
    def cached_tokens(self) -> int:
        return max(self.matched_tokens.values())

    @property
    def prefill_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def missing_tokens(self) -> int:
        """The tokens that no cache has yet. A request in flight may still have to compute them."""
        stored = (n for source, n in self.matched_tokens.items() if source != "open")
        return self.prompt_tokens - max(stored, default=0)


@dataclass(slots=True)
class _RoleTotals:
    """The targets that compete for the same prompts: all prefill workers, or all others."""

    history: DecisionHistory = field(default_factory=DecisionHistory)
    num_targets: int = 0
    capacity_tokens: int = 0


@dataclass(slots=True)
class _TargetState:
    """Everything that the router keeps for one target."""

    cache: TargetCache
    block_size: int
    stats: TargetStats
    last_picked: float
    """The number of the latest reservation on this target, which breaks ties.

    It starts as a random number below 1, so that frontends do not all rotate in the same order.
    """
    max_requests: float
    totals: _RoleTotals
    peer_space: str
    other_frontends: int = 0
    drift: DriftDetector = field(default_factory=DriftDetector)

    def is_full(self, max_prefill_tokens: float) -> bool:
        """Whether one more request would only lengthen the engine's queue.

        The other frontends' load is up to a heartbeat old, so each may always use an equal share.
        """
        own, other, frontends = self.stats.load, self.stats.other_load, 1 + self.other_frontends
        requests = min(own.requests + other.requests, own.requests * frontends)
        prefill = min(own.prefill_tokens + other.prefill_tokens, own.prefill_tokens * frontends)
        return requests >= self.max_requests or prefill >= max_prefill_tokens

    def update_free_tokens(self) -> None:
        cached_tokens = self.cache.count_blocks("device") * self.block_size
        self.stats.free_tokens = max(0, self.stats.capacity_tokens - cached_tokens)


class _TargetScores(NamedTuple):
    """The costs of some targets for one prompt, as parallel lists.

    Routing builds a `RouteCandidate` only for the winner, since one for each target would be slow.
    """

    targets: Sequence[RouteTarget]
    states: list[_TargetState]
    costs: list[float]
    matches_by_block_size: dict[int, PrefixMatch]


class KvRouter:
    """Routes the prompts of one model. Each frontend has its own, and calls it from one thread."""

    def __init__(self, policy: RoutingPolicy, random: Random) -> None:
        self._policy = policy
        self._random = random
        self._indexers: dict[int, KvIndexer] = {}  # by block size
        self._states: dict[RouteTarget, _TargetState] = {}
        self._reservation_numbers = count(1)
        self._targets_by_slot: dict[tuple[int, int], RouteTarget] = {}  # with the block size first
        self._prefill_totals, self._other_totals = _RoleTotals(), _RoleTotals()

    # Routing a prompt

    def has_room(
        self, targets: Iterable[RouteTarget], max_prefill_tokens: float = math.inf
    ) -> bool:
        """Return whether any target is not full. Otherwise a prompt is better routed later."""
        return not all(self._states[target].is_full(max_prefill_tokens) for target in targets)

    def choose(
        self,
        targets: Sequence[RouteTarget],
        token_ids: Sequence[int],
        identity: CacheIdentity = _PLAIN_TEXT,
    ) -> RouteCandidate:
        """Score the targets that passed the caller's filter, and pick the cheapest.

        Choosing changes no load, so `reserve` the result before the next `await`. Otherwise a burst
        of requests all see the same idle target and pile onto it.
        """
        scores = self._score(targets, token_ids, identity, skips_hopeless=True)
        return self._build_candidate(scores, self._pick(scores))

    def score_targets(
        self,
        targets: Sequence[RouteTarget],
        token_ids: Sequence[int],
        identity: CacheIdentity = _PLAIN_TEXT,
    ) -> list[RouteCandidate]:
        """Return a candidate for every target, in the order given, to explain a decision."""
        scores = self._score(targets, token_ids, identity)
        return [self._build_candidate(scores, position) for position in range(len(targets))]

    def _build_candidate(self, scores: _TargetScores, position: int) -> RouteCandidate:
        state = scores.states[position]
        match = scores.matches_by_block_size[state.block_size]
        matched_tokens = match.count_matched_tokens(state.cache.slot)
        pull, peer = match.find_pull(state.cache.slot), None
        if pull:
            matched_tokens["peer"] = pull.depth * state.block_size
            slot = self._random.choice(list(iter_slots(pull.holders)))
            peer = self._targets_by_slot[state.block_size, slot]
        target, cost = scores.targets[position], scores.costs[position]
        return RouteCandidate(target, match.prompt_tokens, matched_tokens, cost, match.hashes, peer)

    def _score(
        self,
        targets: Sequence[RouteTarget],
        token_ids: Sequence[int],
        identity: CacheIdentity,
        *,
        skips_hopeless: bool = False,
    ) -> _TargetScores:
        """With `skips_hopeless`, a target that cannot be the cheapest gets an infinite cost."""
        states = list(map(self._states.__getitem__, targets))
        matches = {
            size: indexer.match(token_ids, identity) for size, indexer in self._indexers.items()
        }
        num_frontends = 1 + states[0].other_frontends if states else 1
        totals = states[0].totals if states else self._other_totals
        average = totals.history.compute_averages(
            totals.num_targets, totals.capacity_tokens, num_frontends
        )
        prefills = [matches[state.block_size].prefill_tokens[state.cache.slot] for state in states]
        cost, per_token, bound = self._policy.cost, self._policy.min_cost_per_token, math.inf
        if skips_hopeless:  # The target with the best match usually wins.
            best = prefills.index(min(prefills))
            bound = cost(prefills[best], states[best].stats, average)
        costs = [
            cost(prefill, state.stats, average) if per_token * prefill <= bound else math.inf
            for prefill, state in zip(prefills, states, strict=True)
        ]
        return _TargetScores(targets, states, costs, matches)

    def _pick(self, scores: _TargetScores) -> int:
        if self._policy.random_ties:
            return pick_cheapest(scores.costs, lambda _: self._random.random())
        states = scores.states
        return pick_cheapest(scores.costs, lambda position: states[position].last_picked)

    def reserve(
        self, candidate: RouteCandidate, *, pinned: bool = False, shares_prefill: bool = False
    ) -> LoadReservation:
        """Count a sequence as load on the candidate's target, until the result is released.

        `pinned` says that the request itself narrowed the choice of targets. `shares_prefill` marks
        a further sequence of a prompt that was just reserved (`n` > 1), which adds no prefill.
        """
        state = self._states[candidate.target]
        stats, prompt_tokens = state.stats, candidate.prompt_tokens
        prefill_tokens = 0 if shares_prefill else candidate.prefill_tokens
        state.last_picked = next(self._reservation_numbers)
        if not shares_prefill:
            decision = RoutingDecision(stats, prompt_tokens, prefill_tokens, is_pinned=pinned)
            state.totals.history.record(decision, state.totals.num_targets)
        # The other frontends see the same caches and load, so they probably make the same choice.
        # Assume so until the worker's next heartbeat, or they would all overload one target.
        # The exception is a conversation's turn, which is drawn by a prefix that is its own.
        own_prefix_tokens = candidate.cached_tokens - candidate.matched_tokens["open"]
        if state.other_frontends and own_prefix_tokens <= candidate.prefill_tokens:
            stats.other_load.requests += state.other_frontends
            stats.other_load.prefill_tokens += state.other_frontends * prefill_tokens
            stats.other_load.context_tokens += state.other_frontends * prompt_tokens
        remove_prompt = state.cache.add_inflight_prompt(candidate.hashes)
        state.update_free_tokens()
        return LoadReservation(stats.load, prefill_tokens, prompt_tokens, remove_prompt)

    def record_cached_tokens(self, candidate: RouteCandidate, cached_tokens: int) -> bool:
        """Compare the cached tokens that the engine reported with the candidate's prediction.

        Return True if the target's cache has just started to drift from the router's index.
        """
        state, matched = self._states[candidate.target], candidate.matched_tokens
        # A pull may come short. An in-flight prompt may not be computed yet, or may match beyond
        # its last sampled block.
        at_least = max(matched.get(tier, 0) for tier in TIERS)
        inflight = matched["open"] + matched["open"] // SAMPLE_SPACING
        plausible = range(at_least, max(candidate.cached_tokens, inflight) + state.block_size)
        return state.drift.observe(
            candidate.prompt_tokens, plausible, candidate.cached_tokens, cached_tokens
        )

    # Following the workers

    def add(
        self,
        target: RouteTarget,
        block_size: int,
        capacity_blocks: int,
        knowledge: CacheKnowledge = "events",
        *,
        needs_checkpoints: bool = False,
        max_running: int | None = None,
        peer_space: str = "",
        prefills_only: bool = False,
    ) -> None:
        """Add a target, with an empty cache and no load. Equal `peer_space` values make peers."""
        indexer = self._indexers.setdefault(block_size, KvIndexer(block_size))
        capacity_tokens = capacity_blocks * block_size
        totals = self._prefill_totals if prefills_only else self._other_totals
        totals.num_targets += 1
        totals.capacity_tokens += capacity_tokens
        cache = indexer.add_target(
            capacity_blocks, knowledge, needs_checkpoints=needs_checkpoints, peer_space=peer_space
        )
        self._targets_by_slot[block_size, cache.slot] = target
        self._states[target] = _TargetState(
            cache,
            block_size,
            TargetStats(capacity_tokens, free_tokens=capacity_tokens),
            last_picked=self._random.random(),
            max_requests=max_running * (1 + _EXTRA_REQUEST_SHARE) if max_running else math.inf,
            totals=totals,
            peer_space=peer_space,
        )

    def drop(self, *targets: RouteTarget) -> None:
        """Remove targets. Each call scans the index, so pass all ranks of a worker together."""
        states = [self._states.pop(target) for target in targets]
        for block_size in {state.block_size for state in states}:
            indexer = self._indexers[block_size]
            indexer.remove_targets([s.cache for s in states if s.block_size == block_size])
            if indexer.is_empty:
                del self._indexers[block_size]
        for state in states:
            del self._targets_by_slot[state.block_size, state.cache.slot]
            state.totals.num_targets -= 1
            state.totals.capacity_tokens -= state.stats.capacity_tokens

    def apply(self, target: RouteTarget, events: Iterable[CacheEvent]) -> None:
        """Update the index with a target's KV events."""
        state = self._states[target]
        state.cache.apply(events)
        state.update_free_tokens()

    def update_other_load(self, target: RouteTarget, load: TargetLoad, frontends: int) -> None:
        """Set the number of other frontends that use a target, and their total load on it.

        The worker counts both, and sends them with each heartbeat.
        """
        state = self._states[target]
        state.stats.other_load, state.other_frontends = load, frontends

    def update_rates(
        self, target: RouteTarget, prefill_tokens_per_s: float, pull_tokens_per_s: float
    ) -> None:
        """Price pulls by a target's measured rates. A rate of 0 is not known."""
        state = self._states[target]
        if state.peer_space:
            is_known = prefill_tokens_per_s and pull_tokens_per_s
            cost = prefill_tokens_per_s / pull_tokens_per_s if is_known else None
            group = self._indexers[state.block_size].peer_groups[state.peer_space]
            group.update_cost(state.cache.slot, cost)

    # Monitoring

    def get_stats(self, target: RouteTarget) -> TargetStats:
        return self._states[target].stats

    def get_drift(self, target: RouteTarget) -> DriftDetector:
        return self._states[target].drift

    def count_cached_blocks(self, target: RouteTarget, tier: CacheTier = "device") -> int:
        """Return how many blocks the index has for a target in one tier."""
        return self._states[target].cache.count_blocks(tier)
