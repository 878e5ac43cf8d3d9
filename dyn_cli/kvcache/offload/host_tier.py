"""Which block is in which slot of host memory. It holds no bytes."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from itertools import count
from typing import Literal

from dyn_cli.core.blocks import BlockHash


@dataclass(eq=False, slots=True)
class HostBlock:
    hash: BlockHash
    parent: BlockHash | None
    slot: int
    state: Literal["saving", "reading", "ready", "lost"]
    """It fills from the device or from disk, and after that its bytes never change."""
    pins: int = 1
    used: int = 0
    is_writing: bool = False


class HostTier:
    """Only a tail can be evicted: a block that is not pinned, and that no other continues."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pinned = 0
        self._empty = list(reversed(range(capacity)))
        self._blocks: dict[BlockHash, HostBlock] = {}
        self._children: Counter[BlockHash] = Counter()
        self._tails: OrderedDict[HostBlock, None] = OrderedDict()  # the next to go first
        self._clock = count(1)
        self._evicted: list[BlockHash] = []

    def get(self, block_hash: BlockHash | None) -> HostBlock | None:
        return self._blocks.get(block_hash) if block_hash else None

    def reserve(
        self,
        block_hash: BlockHash,
        parent: BlockHash | None,
        state: Literal["saving", "reading"],
        *,
        spares_parent: bool = True,
    ) -> HostBlock | None:
        """A pinned slot for a block that is not here yet, or None if no slot can be had."""
        if not self._empty:
            victims = (b for b in self._tails if not (spares_parent and b.hash == parent))
            if (victim := next(victims, None)) is None:
                return None
            self.discard(victim)
            self._evicted.append(victim.hash)
        block = HostBlock(block_hash, parent, self._empty.pop(), state, used=next(self._clock))
        self._blocks[block_hash] = block
        self.pinned += 1
        if parent:
            self._children[parent] += 1
            if before := self.get(parent):
                self._tails.pop(before, None)
        return block

    def pin(self, block: HostBlock) -> None:
        self.pinned += not block.pins
        block.pins += 1
        self._tails.pop(block, None)

    def unpin(self, block: HostBlock) -> None:
        block.pins -= 1
        if block.pins:
            return
        self.pinned -= 1
        if block.state == "lost":
            self._empty.append(block.slot)
        elif not self._children[block.hash]:
            self._tails[block] = None

    def touch(self, block: HostBlock) -> None:
        block.used = next(self._clock)
        if block in self._tails:
            self._tails.move_to_end(block)

    def discard(self, block: HostBlock) -> None:
        """Its slot is free once the last pin has gone."""
        block.state = "lost"
        del self._blocks[block.hash]
        self._tails.pop(block, None)
        if not block.pins:
            self._empty.append(block.slot)
        if block.parent is None:
            return
        if siblings := self._children.pop(block.parent) - 1:
            self._children[block.parent] = siblings
        elif (parent := self.get(block.parent)) and not parent.pins:
            # The rest of a chain is as stale as its tail, unless something has used it since.
            self._tails[parent] = None
            self._tails.move_to_end(parent, last=parent.used > block.used)

    def take_evicted(self) -> list[BlockHash]:
        evicted, self._evicted = self._evicted, []
        return evicted
