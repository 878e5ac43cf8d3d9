"""One model's targets, with their caches and their load."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random

from dyn_cli.core.blocks import BlockHash, CacheEvent, CacheTier, root_hash
from dyn_cli.core.engine import CacheKnowledge
from dyn_cli.core.routing import LoadReservation, RouteTarget, TargetLoad
from dyn_cli.router.drift import DriftDetector
from dyn_cli.router.history import DecisionHistory, RoutingDecision
from dyn_cli.router.indexer import CacheView, KvIndexer, PrefixMatch, Source
from dyn_cli.router.policy import RoutingPolicy, TargetStats, pick

_PLAIN = root_hash()


@dataclass(frozen=True, slots=True)
class RouteCandidate:
    """What sending one prompt to one target would mean."""

    target: RouteTarget
    prompt_tokens: int
    reach: Mapping[Source, int]
    """How many leading tokens each source has there. A tier includes the faster ones."""
    cost: float
    hashes: Sequence[BlockHash] = field(repr=False)

    @property
    def cached_tokens(self) -> int:
        return max(self.reach.values())

    @property
    def prefill_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens


@dataclass(slots=True)
class _Member:
    cache: CacheView
    block_size: int
    standing: TargetStats
    turn: float
    """When it was last picked. Its first is random, so that frontends do not move in step."""
    other_frontends: int = 0
    accuracy: DriftDetector = field(default_factory=DriftDetector)


class KvRouter:
    def __init__(self, policy: RoutingPolicy, random: Random) -> None:
        self._policy = policy
        self._random = random
        self._caches: dict[int, KvIndexer] = {}  # by block size
        self._members: dict[RouteTarget, _Member] = {}
        self._turns = count(1)
        self._history = DecisionHistory()
        self._capacity_tokens = 0

    def add(
        self,
        target: RouteTarget,
        block_size: int,
        capacity_blocks: int,
        knowledge: CacheKnowledge = "events",
        *,
        needs_checkpoints: bool = False,
    ) -> None:
        caches = self._caches.setdefault(block_size, KvIndexer(block_size))
        capacity = capacity_blocks * block_size
        self._capacity_tokens += capacity
        self._members[target] = _Member(
            caches.add(capacity_blocks, knowledge, needs_checkpoints=needs_checkpoints),
            block_size,
            TargetStats(capacity, capacity),
            self._random.random(),
        )

    def drop(self, *targets: RouteTarget) -> None:
        """It takes a pass over the index, so drop a worker's ranks together."""
        members = [self._members.pop(target) for target in targets]
        for size in {member.block_size for member in members}:
            self._caches[size].drop([m.cache for m in members if m.block_size == size])
            if not self._caches[size].used_slots:
                del self._caches[size]
        self._capacity_tokens -= sum(member.standing.capacity_tokens for member in members)

    def apply(self, target: RouteTarget, events: Iterable[CacheEvent]) -> None:
        member = self._members[target]
        member.cache.apply(events)
        self._note_room(member)

    def report_others(self, target: RouteTarget, load: TargetLoad, frontends: int) -> None:
        """What so many other frontends have booked there, as the worker counts it."""
        member = self._members[target]
        member.standing.others, member.other_frontends = load, frontends

    def get_stats(self, target: RouteTarget) -> TargetStats:
        return self._members[target].standing

    def get_drift(self, target: RouteTarget) -> DriftDetector:
        return self._members[target].accuracy

    def cached_blocks(self, target: RouteTarget, tier: CacheTier = "device") -> int:
        return self._members[target].cache.blocks(tier)

    def score_targets(
        self, targets: Sequence[RouteTarget], token_ids: Sequence[int], root: BlockHash = _PLAIN
    ) -> list[RouteCandidate]:
        members, matches, costs = self._weigh(targets, token_ids, root)
        return [
            _quote(target, member, matches, cost)
            for target, member, cost in zip(targets, members, costs, strict=True)
        ]

    def choose(
        self, targets: Sequence[RouteTarget], token_ids: Sequence[int], root: BlockHash = _PLAIN
    ) -> RouteCandidate:
        """Book the result before the next `await`, or a burst will pile onto one idle target."""
        members, matches, costs = self._weigh(targets, token_ids, root)
        if self._policy.random_ties:
            best = pick(costs, lambda _: self._random.random())
        else:
            best = pick(costs, lambda n: members[n].turn)
        return _quote(targets[best], members[best], matches, costs[best])

    def reserve(
        self, quote: RouteCandidate, *, pinned: bool = False, shares_prefill: bool = False
    ) -> LoadReservation:
        """`shares_prefill` is for further answers to a prompt that was just booked."""
        member, hashes = self._members[quote.target], quote.hashes
        standing, prefill_tokens = member.standing, 0 if shares_prefill else quote.prefill_tokens
        member.turn = next(self._turns)
        if not shares_prefill:
            decision = RoutingDecision(
                standing, quote.prompt_tokens, prefill_tokens, free=not pinned
            )
            self._history.record(decision, len(self._members))
        # The others see what this one sees, and so are likely to be doing the same.
        if others := member.other_frontends:
            standing.others.requests += others
            standing.others.prefill_tokens += others * prefill_tokens
            standing.others.context_tokens += others * quote.prompt_tokens
        close = member.cache.open(hashes)
        self._note_room(member)
        return LoadReservation(standing.load, prefill_tokens, quote.prompt_tokens, close)

    def confirm(self, quote: RouteCandidate, cached_tokens: int) -> bool:
        """Takes what the engine really found. True when that begins to drift from the quotes."""
        member = self._members[quote.target]
        # An open prompt may not be computed yet, or may reach past its last mark.
        held = max((n for source, n in quote.reach.items() if source != "open"), default=0)
        most = max(held, quote.reach["open"] * 9 // 8) + member.block_size
        return member.accuracy.observe(
            quote.prompt_tokens, range(held, most), quote.cached_tokens, cached_tokens
        )

    def _weigh(
        self, targets: Sequence[RouteTarget], token_ids: Sequence[int], root: BlockHash
    ) -> tuple[list[_Member], dict[int, PrefixMatch], list[float]]:
        members = list(map(self._members.__getitem__, targets))
        matches = {size: caches.match(token_ids, root) for size, caches in self._caches.items()}
        usual = self._history.usual(len(self._members), self._capacity_tokens)
        cost = self._policy.cost
        costs = [
            cost(matches[m.block_size].prefill_tokens[m.cache.slot], m.standing, usual)
            for m in members
        ]
        return members, matches, costs

    def _note_room(self, member: _Member) -> None:
        held_tokens = member.cache.blocks("device") * member.block_size
        member.standing.free_tokens = max(0, member.standing.capacity_tokens - held_tokens)


def _quote(
    target: RouteTarget, member: _Member, matches: Mapping[int, PrefixMatch], cost: float
) -> RouteCandidate:
    match = matches[member.block_size]
    return RouteCandidate(
        target, match.prompt_tokens, match.reach(member.cache.slot), cost, match.hashes
    )
