"""Tracks which block is in which slot of host memory, and chooses the blocks to evict.

Blocks form a tree, in which each block's parent is the block before it in its prompt. A block is
useless without its parent, so only a *leaf* is evicted, and the least recently used goes first. An
old conversation thus shrinks from its end, while a system prompt that others share stays.

A block is *pinned* while a copy reads or writes its slot, and while a request has been promised it.
That is a reference count, and has nothing to do with page-locked memory. A pinned block is never
evicted, and its slot is never reused, even if the block itself is discarded.

The invariant is that `_evictable` holds exactly the unpinned leaves. This module holds no bytes and
takes no lock: `OffloadTiers` calls it under its own.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from itertools import count
from typing import Literal

from dyn_cli.core.blocks import BlockHash

Filling = Literal["saving", "reading", "pulling"]


@dataclass(eq=False, slots=True)
class HostBlock:
    """A block that has a slot in host memory."""

    hash: BlockHash
    parent: BlockHash | None
    slot: int
    state: Literal[Filling, "ready", "discarded"]
    """The slot is filled by `saving` from the device, `reading` from disk or `pulling` from a peer.

    Once the block is `ready`, its bytes never change. A block that was evicted, or whose slot could
    not be filled, is `discarded`.
    """
    pins: int = 1
    last_used: int = 0
    is_writing_to_disk: bool = False


class HostTier:
    """The slot allocator and prefix cache of host memory."""

    def __init__(self, capacity_blocks: int) -> None:
        self.capacity_blocks = capacity_blocks
        self.num_pinned = 0
        self._free_slots = list(reversed(range(capacity_blocks)))
        self._blocks: dict[BlockHash, HostBlock] = {}
        self._num_children: Counter[BlockHash] = Counter()  # also of parents that are not here
        self._evictable: OrderedDict[HostBlock, None] = OrderedDict()  # the next victim first
        self._clock = count(1)
        self._evicted: list[BlockHash] = []

    def get(self, block_hash: BlockHash | None) -> HostBlock | None:
        return self._blocks.get(block_hash) if block_hash else None

    def allocate(
        self,
        block_hash: BlockHash,
        parent_hash: BlockHash | None,
        state: Filling,
        *,
        may_evict_parent: bool = False,
    ) -> HostBlock | None:
        """Give a new block a slot, and return it pinned. Return None if nothing can be evicted."""
        if not self._free_slots:
            victims = (b for b in self._evictable if may_evict_parent or b.hash != parent_hash)
            victim = next(victims, None)
            if victim is None:
                return None
            self.discard(victim)
            self._evicted.append(victim.hash)
        slot = self._free_slots.pop()
        block = HostBlock(block_hash, parent_hash, slot, state, last_used=next(self._clock))
        self._blocks[block_hash] = block
        self.num_pinned += 1
        if parent_hash:
            self._num_children[parent_hash] += 1
            parent = self.get(parent_hash)
            if parent:
                self._evictable.pop(parent, None)
        return block

    def pin(self, block: HostBlock) -> None:
        if not block.pins:
            self.num_pinned += 1
        block.pins += 1
        self._evictable.pop(block, None)

    def unpin(self, block: HostBlock) -> None:
        block.pins -= 1
        if block.pins:
            return
        self.num_pinned -= 1
        if block.state == "discarded":
            self._free_slots.append(block.slot)
        elif not self._num_children[block.hash]:
            self._evictable[block] = None

    def touch(self, block: HostBlock) -> None:
        """Mark a block as used just now."""
        block.last_used = next(self._clock)
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def discard(self, block: HostBlock) -> None:
        """Remove a block from the cache. Its slot becomes free when its last pin is released."""
        block.state = "discarded"
        del self._blocks[block.hash]
        self._evictable.pop(block, None)
        if not block.pins:
            self._free_slots.append(block.slot)
        if block.parent is None:
            return
        num_siblings = self._num_children.pop(block.parent) - 1
        if num_siblings:
            self._num_children[block.parent] = num_siblings
            return
        parent = self.get(block.parent)
        if parent and not parent.pins:
            # The parent is now a leaf. If nothing has used it since its child was used, it is just
            # as stale, and goes next. Otherwise it goes last, which avoids sorting the queue.
            self._evictable[parent] = None
            self._evictable.move_to_end(parent, last=parent.last_used > block.last_used)

    def take_evicted(self) -> list[BlockHash]:
        """Return the blocks that were evicted since the last call."""
        evicted, self._evicted = self._evicted, []
        return evicted
