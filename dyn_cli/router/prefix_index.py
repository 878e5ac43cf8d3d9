"""Which targets hold which blocks. A target is one bit here, so a set of them is an integer."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, repeat, takewhile
from operator import and_, or_

from dyn_cli.core.blocks import (
    TIERS,
    AllBlocksCleared,
    BlockHash,
    BlocksRemoved,
    BlocksStored,
    CacheEvent,
    CacheTier,
)

Depths = list[tuple[int, int]]
"""Pairs of a set of targets and a number of leading blocks that they all hold, shallowest first.

Each set lies within the one before, so a target's own depth is that of the last pair that has it.
"""


class BlockOwners:
    """A flat map from block hash to the set of its holders. Hashes cover their whole prefix."""

    def __init__(self) -> None:
        self._sets: dict[BlockHash, int] = {}
        self.counts: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._sets)

    def of(self, hashes: Iterable[BlockHash]) -> Iterator[int]:
        return map(self._sets.get, hashes, repeat(0))

    def store(self, bit: int, hashes: Iterable[BlockHash]) -> None:
        sets, added = self._sets, 0
        for block_hash in hashes:
            if (holders := sets.get(block_hash)) is None:
                sets[block_hash] = bit  # most blocks have one holder, and so share this object
            elif holders & bit:
                continue
            else:
                sets[block_hash] = holders | bit
            added += 1
        self.counts[bit] += added

    def remove(self, bit: int, hashes: Iterable[BlockHash]) -> None:
        sets, removed = self._sets, 0
        for block_hash in hashes:
            if (holders := sets.get(block_hash, 0)) == bit:
                del sets[block_hash]
            elif holders & bit:
                sets[block_hash] = holders ^ bit
            else:
                continue
            removed += 1
        self.counts[bit] -= removed

    def clear(self, targets: int) -> None:
        if not sum(self.counts.pop(1 << slot, 0) for slot in slots_in(targets)):
            return
        sets = self._sets
        for block_hash in [held for held, holders in sets.items() if holders & targets]:
            if others := sets.pop(block_hash) & ~targets:
                sets[block_hash] = others


class PrefixIndex:
    """For one model and block size."""

    def __init__(self) -> None:
        self.tiers: dict[CacheTier, BlockOwners] = {tier: BlockOwners() for tier in TIERS}
        self.checkpoints = BlockOwners()
        self.needs_checkpoints = 0
        """The targets that can reuse a prefix on the device only up to one of its checkpoints."""

    def apply(self, bit: int, event: CacheEvent) -> None:
        """Storing a held block, or removing an absent one, changes nothing."""
        match event:
            case BlocksStored(hashes, tier, checkpoints):
                self.tiers[tier].store(bit, hashes)
                if checkpoints:
                    self.checkpoints.store(bit, checkpoints)
            case BlocksRemoved(hashes, tier, checkpoints):
                self.tiers[tier].remove(bit, hashes)
                if checkpoints:
                    self.checkpoints.remove(bit, checkpoints)
            case AllBlocksCleared():
                self.clear(bit)

    def clear(self, targets: int) -> None:
        for holders in (*self.tiers.values(), self.checkpoints):
            holders.clear(targets)

    def overlap(self, hashes: Sequence[BlockHash]) -> dict[CacheTier, Depths]:
        """For each tier in use: how far a prompt gets with that tier and the faster ones."""
        found: dict[CacheTier, Depths] = {}
        in_use = [holders for holders in self.tiers.values() if holders]
        for tier, holders in self.tiers.items():
            if holders:
                sets = holders.of(hashes)
                for faster in in_use[: len(found)]:
                    sets = map(or_, sets, faster.of(hashes))
                if tier == "device" and self.needs_checkpoints:
                    sets = self._cut_at_checkpoints(sets, hashes)
                found[tier] = depths(sets)
        return found

    def _cut_at_checkpoints(
        self, sets: Iterator[int], hashes: Sequence[BlockHash]
    ) -> Iterator[int]:
        """Keep a block's holder only if it can resume there, or at a later block of the prefix."""
        prefixes = takewhile(bool, accumulate(sets, and_))
        can_resume = map(or_, self.checkpoints.of(hashes), repeat(~self.needs_checkpoints))
        ends: list[int] = list(map(and_, prefixes, can_resume))
        reaches: list[int] = list(accumulate(reversed(ends), or_))
        return reversed(reaches)


def depths(sets: Iterable[int]) -> Depths:
    """From the holders of each block in turn. A gap ends a target's run, as it does in an engine.

    The loop over blocks stays inside itertools, which makes an exact walk as quick as a search.
    """
    found, depth = [], 0
    for holders, run in groupby(takewhile(bool, accumulate(sets, and_))):
        depth += len(list(run))
        found.append((holders, depth))
    return found


def depth_of(slot: int, found: Depths) -> int:
    """A target's slot is the position of its bit."""
    return next((depth for holders, depth in reversed(found) if holders >> slot & 1), 0)


def slots_in(targets: int) -> Iterator[int]:
    while targets:
        yield (slot := targets.bit_length() - 1)
        targets ^= 1 << slot
