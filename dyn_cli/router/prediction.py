"""Predictions of the blocks that a target holds, for when no KV event says so.

`InflightPrefixes` covers the time between sending a prompt and receiving its events.
`ApproximateIndex` covers engines that have a prefix cache but publish no events.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from functools import lru_cache

from dyn_cli.core.blocks import BlockHash, BlocksRemoved, BlocksStored, CacheEvent
from dyn_cli.router.prefix_index import BlockOwners, MatchDepths, compute_depths

SAMPLE_SPACING = 8
"""The gap after a sampled block is its position divided by this number, and at least 1."""


class InflightPrefixes:
    """The prompts of unfinished requests, which their targets are computing or have computed.

    A burst of requests with one new prefix arrives before any event for that prefix. Counting these
    prompts as cached keeps the burst on one target, which then computes the prefix only once.

    Every request is added and removed again, so only a sample of its blocks is indexed: the first
    16, and then blocks at growing gaps. The work grows with the logarithm of the prompt's length,
    and a match is understated by at most an eighth. All prompts are sampled at the same positions,
    and a hash covers its whole prefix, so a match is never overstated.
    """

    def __init__(self) -> None:
        self._owners = BlockOwners()
        self._ref_counts: dict[int, Counter[BlockHash]] = {}
        """How many unfinished requests contain each sampled block, by the target's bit."""

    def add(self, bit: int, hashes: Sequence[BlockHash]) -> None:
        sampled = _sample_blocks(hashes)
        self._ref_counts.setdefault(bit, Counter()).update(sampled)
        self._owners.store(bit, sampled)

    def remove(self, bit: int, hashes: Sequence[BlockHash]) -> None:
        """Undo one call of `add` that had the same arguments."""
        ref_counts, unused = self._ref_counts[bit], []
        for block_hash in _sample_blocks(hashes):
            remaining = ref_counts.pop(block_hash) - 1
            if remaining:
                ref_counts[block_hash] = remaining
            else:
                unused.append(block_hash)
        self._owners.remove(bit, unused)

    def clear(self, bit: int) -> None:
        """Remove all prompts of one target."""
        self._owners.remove(bit, self._ref_counts.pop(bit, ()))

    def overlap(self, hashes: Sequence[BlockHash]) -> MatchDepths:
        """Match a prompt's blocks. Each depth ends at the last sampled block that matches."""
        positions = _list_sample_positions(len(hashes))
        depths = compute_depths(self._owners.look_up(_sample_blocks(hashes)))
        return [(targets, positions[num_samples - 1] + 1) for targets, num_samples in depths]


def _sample_blocks(hashes: Sequence[BlockHash]) -> list[BlockHash]:
    return [hashes[position] for position in _list_sample_positions(len(hashes))]


@lru_cache(4096)
def _list_sample_positions(num_blocks: int) -> list[int]:
    positions, position = [], 0
    while position < num_blocks:
        positions.append(position)
        position += max(1, position // SAMPLE_SPACING)
    return positions


class ApproximateIndex:
    """A model of one target's prefix cache as an LRU cache of the prompts that were sent there."""

    def __init__(self, capacity_blocks: int) -> None:
        self._capacity_blocks = capacity_blocks
        self._blocks: OrderedDict[BlockHash, None] = OrderedDict()  # least recently used first

    def record_prompt(self, hashes: Sequence[BlockHash]) -> list[CacheEvent]:
        """Add a prompt's blocks, and return the events that the engine would have published."""
        for block_hash in reversed(hashes):  # engines evict a prefix from its end
            self._blocks[block_hash] = None
            self._blocks.move_to_end(block_hash)
        excess = len(self._blocks) - self._capacity_blocks
        evicted = [self._blocks.popitem(last=False)[0] for _ in range(excess)]
        return [BlocksStored(list(hashes)), BlocksRemoved(evicted)]
