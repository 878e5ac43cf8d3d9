"""Works out how much prefill a prompt needs on each target.

A target can get a block from five *sources*: its device cache, a request in flight with the same
prefix, host memory, disk, or the host memory of a peer. `KvIndexer` combines them into one number
for each target, the tokens of prefill left, in which a token that has to be loaded counts as a
fraction of a computed one.

Block hashes depend on the block size, so the router has one indexer for each size in use.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import Literal, NamedTuple

from dyn_cli.core.blocks import TIERS, BlockHash, CacheEvent, CacheIdentity, CacheTier
from dyn_cli.core.engine import CacheKnowledge
from dyn_cli.router.prediction import ApproximateIndex, InflightPrefixes
from dyn_cli.router.prefix_index import MatchDepths, PrefixIndex, TargetSet, get_depth, iter_slots

BlockSource = Literal[CacheTier, "open", "peer"]
"""A cache tier, the prompts of requests in flight, or a peer. /dyn/explain shows these names."""

SOURCE_COSTS: dict[BlockSource, float] = {"device": 0, "open": 0, "host": 0.1, "disk": 0.2}
"""What a token from each source costs, as a share of computing it. The cheapest comes first."""

_UNMEASURED_PULL_COST = 0.2
_MIN_PULL_TOKENS = 256  # A shorter pull would be mostly the fixed cost of its connection.


@dataclass(slots=True)
class PeerGroup:
    """Targets that can pull blocks from each other."""

    targets: TargetSet = 0
    pull_cost: float = _UNMEASURED_PULL_COST
    """The time to pull a token, as a share of the time to compute it."""
    _pull_costs: dict[int, float] = field(default_factory=dict)

    def update_cost(self, slot: int, pull_cost: float | None) -> None:
        """Record one member's measurement, or None if it has no recent one."""
        costs = self._pull_costs
        if costs.get(slot) != pull_cost:
            costs.pop(slot, None)
            if pull_cost is not None:
                costs[slot] = pull_cost
            self.pull_cost = fmean(costs.values()) if costs else _UNMEASURED_PULL_COST


class PeerMatch(NamedTuple):
    """The longest prefix of a prompt that any member of a `PeerGroup` has in its host tier."""

    members: TargetSet
    holders: TargetSet
    depth: int
    token_cost: float


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    """The result of matching one prompt against all targets of one indexer."""

    prompt_tokens: int
    block_size: int
    hashes: list[BlockHash]
    depths: dict[BlockSource, MatchDepths]
    prefill_tokens: list[float]
    """The prefill left on each target, by slot. Loaded tokens count at their source's cost."""
    peers: Sequence[PeerMatch] = ()

    def find_pull(self, slot: int) -> PeerMatch | None:
        """Return the prefix that a target should pull, if a peer has much more than its tiers."""
        peers = next((match for match in self.peers if match.members >> slot & 1), None)
        if peers is None:
            return None
        own = max(get_depth(slot, self.depths.get(tier, [])) for tier in TIERS)
        return peers if (peers.depth - own) * self.block_size >= _MIN_PULL_TOKENS else None

    def count_matched_tokens(self, slot: int) -> dict[BlockSource, int]:
        """Return how many leading tokens of the prompt each source has on one target."""
        return {
            source: self.block_size * get_depth(slot, depths)
            for source, depths in self.depths.items()
        }


class KvIndexer:
    """The cached and in-flight prefixes of all targets that have one block size.

    The indexer gives each target the lowest free slot, which keeps the bit sets short.
    """

    def __init__(self, block_size: int) -> None:
        self.index = PrefixIndex()
        self.inflight = InflightPrefixes()
        self.peer_groups: defaultdict[str, PeerGroup] = defaultdict(PeerGroup)
        self._block_size = block_size
        self._used_slots: set[int] = set()
        self._num_slots = 0  # one more than the highest slot ever used

    @property
    def is_empty(self) -> bool:
        return not self._used_slots

    def add_target(
        self,
        capacity_blocks: int,
        knowledge: CacheKnowledge,
        *,
        needs_checkpoints: bool = False,
        peer_space: str = "",
    ) -> "TargetCache":
        slot = next(slot for slot in count() if slot not in self._used_slots)
        self._used_slots.add(slot)
        self._num_slots = max(self._num_slots, slot + 1)
        if needs_checkpoints:
            self.index.needs_checkpoints |= 1 << slot
        if peer_space:
            self.peer_groups[peer_space].targets |= 1 << slot
        return TargetCache(self, slot, capacity_blocks, knowledge)

    def remove_targets(self, caches: Sequence["TargetCache"]) -> None:
        """Forget all that these targets hold, so that new targets can reuse their slots."""
        targets = sum(cache.bit for cache in caches)
        self.index.clear(targets)
        self.index.needs_checkpoints &= ~targets
        for space, group in list(self.peer_groups.items()):
            group.targets &= ~targets
            for cache in caches:
                group.update_cost(cache.slot, None)
            if not group.targets:
                del self.peer_groups[space]
        for cache in caches:
            cache.tracks_inflight = False
            self.inflight.clear(cache.bit)
            self._used_slots.remove(cache.slot)

    def match(self, token_ids: Sequence[int], identity: CacheIdentity) -> PrefixMatch:
        block_size, num_tokens = self._block_size, len(token_ids)
        # Engines always compute the last token, since its logits are not cached.
        hashes = identity.hash_prompt(token_ids, block_size)
        del hashes[(num_tokens - 1) // block_size :]
        depths: dict[BlockSource, MatchDepths] = {"open": self.inflight.overlap(hashes)}
        depths.update(self.index.overlap(hashes).items())
        peers = list(self._match_peers(hashes)) if self.peer_groups else ()
        prefill_tokens = self._compute_prefill_tokens(num_tokens, depths, peers)
        return PrefixMatch(num_tokens, block_size, hashes, depths, prefill_tokens, peers)

    def _match_peers(self, hashes: Sequence[BlockHash]) -> Iterator[PeerMatch]:
        """Yield the match of each group in which a pull is quicker than computing the tokens."""
        in_host = self.index.overlap_in_host(hashes)
        for group in self.peer_groups.values():
            token_cost = group.pull_cost + SOURCE_COSTS["host"]
            held = [(holders, depth) for holders, depth in in_host if holders & group.targets]
            if held and token_cost < 1:
                holders, depth = held[-1]
                yield PeerMatch(group.targets, holders & group.targets, depth, token_cost)

    def _compute_prefill_tokens(
        self, num_tokens: int, depths: Mapping[BlockSource, MatchDepths], peers: Iterable[PeerMatch]
    ) -> list[float]:
        """Return the prefill left on each slot, taking every block from its cheapest source.

        A loop over targets would be slow in a large cluster. But the targets fall into a few groups
        that match equally, such as all that hold just the system prompt. So start with one group
        that matches nothing, and split off the targets that each source takes deeper.
        """
        groups = [_MatchGroup((1 << self._num_slots) - 1, 0, num_tokens)]
        for source, token_cost in SOURCE_COSTS.items():
            for targets, depth in depths.get(source, ()):
                saving = self._block_size * (1 - token_cost)
                groups = [part for group in groups for part in group.split(targets, depth, saving)]
        for members, _, depth, token_cost in peers:
            saving = self._block_size * (1 - token_cost)
            max_depth = depth - _MIN_PULL_TOKENS / self._block_size
            groups = [
                part
                for group in groups
                for part in group.split(members if group.depth <= max_depth else 0, depth, saving)
            ]
        # Fill the list with the largest group's value, so only the other targets are visited.
        groups.sort(key=lambda group: group.targets.bit_count())
        prefill_tokens = [groups.pop().prefill_tokens] * self._num_slots
        for group in groups:
            for slot in iter_slots(group.targets):
                prefill_tokens[slot] = group.prefill_tokens
        return prefill_tokens


class _MatchGroup(NamedTuple):
    """Targets that match a prompt equally deep, at the same cost."""

    targets: TargetSet
    depth: int
    prefill_tokens: float

    def split(
        self, owners: TargetSet, depth: int, saving_per_block: float
    ) -> Iterator["_MatchGroup"]:
        """Yield the members that `owners` extends to `depth`, then the rest. Neither is empty."""
        deeper = self.targets & owners if depth > self.depth else 0
        if deeper:
            saving = saving_per_block * (depth - self.depth)
            yield _MatchGroup(deeper, depth, self.prefill_tokens - saving)
        rest = self.targets ^ deeper
        if rest:
            yield _MatchGroup(rest, self.depth, self.prefill_tokens)


class TargetCache:
    """One target's handle on an indexer, through which its blocks are updated."""

    def __init__(
        self, indexer: KvIndexer, slot: int, capacity_blocks: int, knowledge: CacheKnowledge
    ) -> None:
        self.slot = slot
        self.bit = 1 << slot
        self.tracks_inflight = knowledge != "none"
        """False if the engine has no prefix cache, and once the target has been removed."""
        self._indexer = indexer
        self._approximation = (
            ApproximateIndex(capacity_blocks) if knowledge == "predicted" else None
        )

    def count_blocks(self, tier: CacheTier) -> int:
        return self._indexer.index.tiers[tier].num_blocks[self.bit]

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            self._indexer.index.apply(self.bit, event)

    def add_inflight_prompt(self, hashes: Sequence[BlockHash]) -> Callable[[], None]:
        """Record that a prompt was sent to this target. Call the result when its request ends."""

        def remove_prompt() -> None:
            # If the target was removed meanwhile, its slot may belong to another target by now.
            if self.tracks_inflight:
                self._indexer.inflight.remove(self.bit, hashes)

        if self.tracks_inflight:
            self._indexer.inflight.add(self.bit, hashes)
        if self._approximation:
            self.apply(self._approximation.record_prompt(hashes))
        return remove_prompt
