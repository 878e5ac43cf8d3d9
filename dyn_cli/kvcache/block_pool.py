"""A fixed pool of KV blocks that doubles as a prefix cache, like vLLM's `BlockPool`.

The pool manages block ids and holds no tensors. Every block is in exactly one of three states:

- *in use*: at least one sequence references it;
- *evictable*: no sequence references it, but it holds a full block that a later prompt may reuse;
- *empty*: it holds nothing.

Allocation takes empty blocks first, and then evicts the least recently used.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from dyn_cli.core.blocks import BlockHash, BlocksRemoved, BlocksStored, CacheEvent


class BlockPool:
    """Allocates blocks to sequences, and records a KV event whenever the cached set changes."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._ref_counts = [0] * num_blocks
        self._block_by_hash: dict[BlockHash, int] = {}
        self._hash_by_block: dict[int, BlockHash] = {}
        self._events: list[CacheEvent] = []

    @property
    def num_free_blocks(self) -> int:
        """The number of blocks that are empty or evictable."""
        return len(self._empty) + len(self._evictable)

    def match(self, hashes: Iterable[BlockHash]) -> list[int]:
        """Return the blocks of the longest cached prefix, without referencing them."""
        blocks = []
        for block_hash in hashes:
            block = self._block_by_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, num_new_blocks: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Reference the `cached` blocks and allocate new ones, and return them all in that order.

        If there is no room, change nothing and return None.
        """
        num_evictable_hits = sum(block in self._evictable for block in cached)
        if num_new_blocks + num_evictable_hits > self.num_free_blocks:
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = [*cached, *(self._allocate() for _ in range(num_new_blocks))]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def cache_block(self, block: int, block_hash: BlockHash) -> None:
        """Make a full, computed block reusable, unless another block with this hash already is."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash
            self._record_event(BlocksStored, block_hash)

    def release(self, blocks: Sequence[int]) -> None:
        """Drop one reference to each of a sequence's blocks, which are given in order."""
        # Release the last block first, so that it is evicted first.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def reset(self) -> None:
        """Empty the prefix cache, without an event. No block may be in use."""
        self._empty += self._evictable
        for table in (self._evictable, self._block_by_hash, self._hash_by_block):
            table.clear()
        self._events.clear()

    def take_events(self) -> list[CacheEvent]:
        """Return the events since the last call."""
        events, self._events = self._events, []
        return events

    def _allocate(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_by_block.pop(block)
        del self._block_by_hash[block_hash]
        self._record_event(BlocksRemoved, block_hash)
        return block

    def _record_event(
        self, event_type: type[BlocksStored | BlocksRemoved], block_hash: BlockHash
    ) -> None:
        """Extend the last event if it has the same type, or else start a new one."""
        last = self._events[-1] if self._events else None
        if isinstance(last, event_type):
            last.hashes.append(block_hash)
        else:
            self._events.append(event_type([block_hash]))
