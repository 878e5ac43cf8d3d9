"""Blocks that the router expects a target to hold, without having been told."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from functools import lru_cache

from dyn_cli.core.blocks import BlockHash, BlocksRemoved, BlocksStored, CacheEvent
from dyn_cli.router.prefix_index import BlockOwners, Depths, depths

_MARKS_PER_DOUBLING = 8


class InflightPrefixes:
    """The prompts of open requests, which their targets are computing or have computed.

    A burst with one new prefix arrives before any event does. Only some of a prompt's blocks are
    marked, which understates a match by at most an eighth and keeps long prompts cheap.
    """

    def __init__(self) -> None:
        self._holders = BlockOwners()
        self._users: dict[int, Counter[BlockHash]] = {}

    def add(self, bit: int, hashes: Sequence[BlockHash]) -> None:
        self._users.setdefault(bit, Counter()).update(marked := _marked(hashes))
        self._holders.store(bit, marked)

    def remove(self, bit: int, hashes: Sequence[BlockHash]) -> None:
        users, unused = self._users[bit], []
        for block_hash in _marked(hashes):
            if others := users.pop(block_hash) - 1:
                users[block_hash] = others
            else:
                unused.append(block_hash)
        self._holders.remove(bit, unused)

    def drop(self, bit: int) -> None:
        self._holders.remove(bit, self._users.pop(bit, ()))

    def overlap(self, hashes: Sequence[BlockHash]) -> Depths:
        marks = _marks(len(hashes))
        found = depths(self._holders.of(_marked(hashes)))
        return [(holders, marks[count - 1] + 1) for holders, count in found]


def _marked(hashes: Sequence[BlockHash]) -> list[BlockHash]:
    return [hashes[position] for position in _marks(len(hashes))]


@lru_cache(4096)
def _marks(blocks: int) -> list[int]:
    positions, position = [], 0
    while position < blocks:
        positions.append(position)
        position += max(1, position // _MARKS_PER_DOUBLING)
    return positions


class ApproximateIndex:
    """Stands in for the events of an engine that gives none: it keeps what was last sent there."""

    def __init__(self, capacity_blocks: int) -> None:
        self._capacity_blocks = capacity_blocks
        self._held: OrderedDict[BlockHash, None] = OrderedDict()  # least recently used first

    def use(self, hashes: Sequence[BlockHash]) -> list[CacheEvent]:
        for block_hash in reversed(hashes):  # engines evict a chain's tail before its head
            self._held[block_hash] = None
            self._held.move_to_end(block_hash)
        excess = len(self._held) - self._capacity_blocks
        evicted = [self._held.popitem(last=False)[0] for _ in range(excess)]
        return [BlocksStored(list(hashes)), BlocksRemoved(evicted)]
