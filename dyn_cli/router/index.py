"""Which targets hold which blocks, for one model and block size."""

from collections.abc import Iterable
from itertools import count

from dyn_cli.core.blocks import BlockHash, CacheEvent, Cleared, Removed, Stored
from dyn_cli.core.target import Target


class PrefixIndex:
    """A flat map from block hash to a bit set of its holders. Hashes cover their whole prefix."""

    def __init__(self) -> None:
        self._holders: dict[BlockHash, int] = {}
        self._bits: dict[Target, int] = {}
        self._block_counts: dict[Target, int] = {}

    def add(self, target: Target) -> None:
        used = set(self._bits.values())
        self._bits[target] = next(1 << n for n in count() if 1 << n not in used)
        self._block_counts[target] = 0

    def drop(self, target: Target) -> None:
        self.apply(target, Cleared())
        del self._bits[target], self._block_counts[target]

    def cached_blocks(self, target: Target) -> int:
        return self._block_counts[target]

    def apply(self, target: Target, event: CacheEvent) -> None:
        """Storing a held block, or removing an absent one, changes nothing."""
        match event:
            case Stored(hashes):
                self._store(target, hashes)
            case Removed(hashes):
                self._remove(target, hashes)
            case Cleared():
                self._remove(target, list(self._holders))

    def overlap_blocks(self, hashes: Iterable[BlockHash]) -> dict[Target, int]:
        """How many of the leading blocks each target holds without a gap."""
        depths: dict[int, int] = {}
        matching, depth = sum(self._bits.values()), 0
        for block_hash in hashes:
            still_matching = matching & self._holders.get(block_hash, 0)
            if not still_matching:
                break
            if still_matching != matching:
                depths[matching ^ still_matching] = depth
            matching, depth = still_matching, depth + 1
        depths[matching] = depth
        return {
            target: next(depth for group, depth in depths.items() if group & bit)
            for target, bit in self._bits.items()
        }

    def _store(self, target: Target, hashes: Iterable[BlockHash]) -> None:
        bit = self._bits[target]
        for block_hash in hashes:
            holders = self._holders.get(block_hash, 0)
            if not holders & bit:
                self._holders[block_hash] = holders | bit
                self._block_counts[target] += 1

    def _remove(self, target: Target, hashes: Iterable[BlockHash]) -> None:
        bit = self._bits[target]
        for block_hash in hashes:
            holders = self._holders.get(block_hash, 0)
            if holders == bit:
                del self._holders[block_hash]
            elif holders & bit:
                self._holders[block_hash] = holders ^ bit
            else:
                continue
            self._block_counts[target] -= 1
