"""A bounded pool of KV blocks that doubles as a prefix cache. It holds ids, not tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from dyn_cli.core.blocks import BlockHash, BlocksRemoved, BlocksStored, CacheEvent


class BlockPool:
    """Each block is empty, held by sequences, or idle: cached, unheld and next to be evicted."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * num_blocks
        self._block_of: dict[BlockHash, int] = {}
        self._hash_of: dict[int, BlockHash] = {}
        self._events: list[CacheEvent] = []

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + len(self._idle)

    def match(self, hashes: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest cached prefix. Changes nothing."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, new_blocks: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Holds `cached` and as many new blocks after them, or nothing if there is no room."""
        if new_blocks + sum(block in self._idle for block in cached) > self.free_blocks:
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = [*cached, *(self._take() for _ in range(new_blocks))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def remember(self, block: int, block_hash: BlockHash) -> None:
        """Offers a full, computed block for reuse. If a twin got there first, the twin stays."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._record(BlocksStored, block_hash)

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first, so that it is evicted first: a block is useless without those before it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._idle.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._record(BlocksRemoved, block_hash)
        return block

    def _record(self, kind: type[BlocksStored | BlocksRemoved], block_hash: BlockHash) -> None:
        if self._events and isinstance(last := self._events[-1], kind):
            last.hashes.append(block_hash)
        else:
            self._events.append(kind([block_hash]))
