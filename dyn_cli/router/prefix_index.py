"""The prefix index: which targets hold which KV blocks.

Two ideas keep a lookup fast with a million blocks and a thousand targets.

A block's hash covers the whole prefix that ends with the block. The index is therefore a flat dict
and needs no radix tree: a lookup reads the entries of the prompt's blocks.

A set of targets is an `int` used as a bit set. Each target has a *slot* number, and its *bit* is
`1 << slot`. One `&` then intersects all targets at once. A target can reuse a block only if it also
holds every earlier block, so a lookup is a running intersection:

    block                   0      1      2      3
    owners              0b111  0b011  0b101  0b001
    running `&`         0b111  0b011  0b001  0b001

Slot 2 matches one block, slot 1 matches two, and slot 0 all four. Slot 2 also holds block 2, which
is useless without block 1. The number of leading blocks that a target matches is its *depth*.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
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

_STRIDE = 32  # blocks

TargetSet = int
"""A bit set of targets, by slot."""

MatchDepths = list[tuple[TargetSet, int]]
"""The result of a lookup: pairs of a set of targets and a depth that they all reach.

Depths increase, and each set is a subset of the one before. A target's own depth is that of the
last pair that contains it. The example above gives `[(0b111, 1), (0b011, 2), (0b001, 4)]`.
"""


class BlockOwners:
    """A map from each block's hash to the set of targets that hold it. No set is empty."""

    def __init__(self) -> None:
        self._owners: dict[BlockHash, TargetSet] = {}
        self.num_blocks: Counter[int] = Counter()
        """How many blocks each target holds, by the target's bit."""

    def __bool__(self) -> bool:
        return bool(self._owners)

    def look_up(self, hashes: Iterable[BlockHash]) -> Iterator[TargetSet]:
        """Yield each block's owners. This is lazy, so a lookup can stop at the first miss."""
        return map(self._owners.get, hashes, repeat(0))

    def store(self, bit: int, hashes: Iterable[BlockHash]) -> None:
        owners_by_hash, added = self._owners, 0
        for block_hash in hashes:
            owners = owners_by_hash.get(block_hash)
            if owners is None:
                # Most blocks have one owner. Sharing the object `bit` saves an int for each.
                owners_by_hash[block_hash] = bit
            elif owners & bit:
                continue
            else:
                owners_by_hash[block_hash] = owners | bit
            added += 1
        self.num_blocks[bit] += added

    def remove(self, bit: int, hashes: Iterable[BlockHash]) -> None:
        owners_by_hash, removed = self._owners, 0
        for block_hash in hashes:
            owners = owners_by_hash.get(block_hash, 0)
            if owners == bit:
                del owners_by_hash[block_hash]
            elif owners & bit:
                owners_by_hash[block_hash] = owners ^ bit
            else:
                continue
            removed += 1
        self.num_blocks[bit] -= removed

    def clear(self, targets: TargetSet) -> None:
        """Remove all blocks of these targets. Unless they hold none, this scans the whole map."""
        num_held = sum(self.num_blocks.pop(1 << slot, 0) for slot in iter_slots(targets))
        if not num_held:
            return
        owners_by_hash = self._owners
        for block_hash in [held for held, owners in owners_by_hash.items() if owners & targets]:
            remaining = owners_by_hash.pop(block_hash) & ~targets
            if remaining:
                owners_by_hash[block_hash] = remaining


class PrefixIndex:
    """The owners of every block in each cache tier, for one model and block size.

    A hybrid model, which has sliding-window or Mamba layers, can resume a cached prefix only at the
    end of certain blocks, its *checkpoints*. See `dyn_cli.kvcache.events.checkpoints`.
    """

    def __init__(self) -> None:
        self.tiers: dict[CacheTier, BlockOwners] = {tier: BlockOwners() for tier in TIERS}
        self.needs_checkpoints: TargetSet = 0
        """The targets whose match on the device ends at its last checkpoint."""
        self._checkpoints = BlockOwners()

    def apply(self, bit: int, event: CacheEvent) -> None:
        """Apply one target's event. Storing a held block or removing an absent one does nothing."""
        match event:
            case BlocksStored(hashes, tier, checkpoints):
                self.tiers[tier].store(bit, hashes)
                if checkpoints:
                    self._checkpoints.store(bit, checkpoints)
            case BlocksRemoved(hashes, tier, checkpoints):
                self.tiers[tier].remove(bit, hashes)
                if checkpoints:
                    self._checkpoints.remove(bit, checkpoints)
            case AllBlocksCleared():
                self.clear(bit)

    def clear(self, targets: TargetSet) -> None:
        for owners in (*self.tiers.values(), self._checkpoints):
            owners.clear(targets)

    def overlap(self, hashes: Sequence[BlockHash]) -> dict[CacheTier, MatchDepths]:
        """Match a prompt's blocks against each tier that holds anything.

        A tier's depths include the faster tiers, because a prefix may start on the device and
        continue in host memory or on disk.
        """
        depths: dict[CacheTier, MatchDepths] = {}
        tiers: list[BlockOwners] = []

        def look_up(blocks: Sequence[BlockHash]) -> Iterator[TargetSet]:
            return reduce(partial(map, or_), [tier.look_up(blocks) for tier in tiers])

        for name, tier in self.tiers.items():
            if not tier:
                continue
            tiers.append(tier)
            if name == "device" and self.needs_checkpoints:
                depths[name] = compute_depths(self._cut_at_last_checkpoint(look_up(hashes), hashes))
            else:
                depths[name] = _search_depths(look_up, hashes)
        return depths

    def overlap_in_host(self, hashes: Sequence[BlockHash]) -> MatchDepths:
        """Match a prompt's blocks against the host tier alone, which is what peers can pull."""
        return _search_depths(self.tiers["host"].look_up, hashes)

    def _cut_at_last_checkpoint(
        self, owners: Iterator[TargetSet], hashes: Sequence[BlockHash]
    ) -> Iterator[TargetSet]:
        """Remove each hybrid target from the owners of the blocks after its last checkpoint."""
        holds_prefix = takewhile(bool, accumulate(owners, and_))
        # A target that needs no checkpoints can resume at every block.
        has_state = map(or_, self._checkpoints.look_up(hashes), repeat(~self.needs_checkpoints))
        resumes_here: list[TargetSet] = list(map(and_, holds_prefix, has_state))
        resumes_here_or_later: list[TargetSet] = list(accumulate(reversed(resumes_here), or_))
        return reversed(resumes_here_or_later)


def compute_depths(owners: Iterable[TargetSet]) -> MatchDepths:
    """Return how deep each target matches, given the owners of each block of a prompt in order.

    The loop over blocks runs inside itertools, and Python code runs only where the set changes.
    """
    depths, depth = [], 0
    for targets, run in groupby(takewhile(bool, accumulate(owners, and_))):
        depth += len(list(run))
        depths.append((targets, depth))
    return depths


def _search_depths(
    look_up: Callable[[Sequence[BlockHash]], Iterator[TargetSet]], hashes: Sequence[BlockHash]
) -> MatchDepths:
    """Do as `compute_depths` does, but skip each stride whose last block all the targets hold.

    Caches evict a prefix from its end, so such a stride has no gap. If it did, the match would be
    overstated, which costs a cache hit but never changes a response.
    """
    depths: dict[TargetSet, int] = {}
    matching, start = next(look_up(hashes[:1]), 0), 0
    while matching:
        for last_owners in look_up(hashes[start + _STRIDE - 1 :: _STRIDE]):
            if matching & ~last_owners:
                break
            start += _STRIDE
        depths[matching] = start
        owners = map(and_, look_up(hashes[start : start + _STRIDE]), repeat(matching))
        for matching, depth in compute_depths(owners):
            depths[matching] = start + depth
        start += _STRIDE
        if depths[matching] != start:
            break
    return list(depths.items())


def get_depth(slot: int, depths: MatchDepths) -> int:
    """Return the number of leading blocks that the target in `slot` matches."""
    return next((depth for targets, depth in reversed(depths) if targets >> slot & 1), 0)


def iter_slots(targets: TargetSet) -> Iterator[int]:
    """Yield the slot of each target in the set, highest first."""
    while targets:
        slot = targets.bit_length() - 1
        yield slot
        targets ^= 1 << slot
