"""Finds the blocks at which a hybrid model can resume a cached prefix.

A hybrid model mixes full attention with sliding-window or Mamba layers, and vLLM caches each kind
of layer in a separate *KV cache group*. The full-attention group keeps every block of a prefix. The
other groups need, and keep, much less: the few blocks of the window, or one Mamba state.

The engine can resume at the end of a block only if every group still has what it needs there. Such
a block is a *checkpoint*, and a cached prefix is reusable only up to its last one. With a window of
two blocks:

    block             0  1  2  3  4  5
    full attention    x  x  x  x  x  x
    sliding window    x  .  x  x  .  x
    checkpoint        x  .  .  x  .  .

Block 0 needs no earlier block, since the prompt starts there. Block 5 lacks block 4, so this prefix
of six blocks gives a hit of four.

Each group counts, for every block that it holds, the run of adjacent held blocks that ends there.
The count is capped at what the group needs, so an event only changes the counts within one window.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dyn_cli.core.blocks import BlockHash
from dyn_cli.kvcache.events.translation import EngineHash


@dataclass(slots=True)
class _GroupBlock:
    """A block that one KV cache group holds."""

    hash: BlockHash
    parent: BlockHash | None
    copies: int = 1
    run_length: int = 0
    """How many adjacent held blocks end with this one, up to the number that resuming needs."""


class _LayerGroup:
    """The blocks that one KV cache group of sliding-window or Mamba layers holds."""

    def __init__(self, needed_blocks: int) -> None:
        self._needed_blocks = needed_blocks
        self._blocks: dict[BlockHash, _GroupBlock] = {}
        self._by_engine_hash: dict[EngineHash, list[_GroupBlock]] = {}  # an entry for each copy
        self._children: defaultdict[BlockHash | None, set[BlockHash]] = defaultdict(set)

    def can_resume(self, block_hash: BlockHash) -> bool:
        block = self._blocks.get(block_hash)
        return block is not None and block.run_length == self._needed_blocks

    def store(
        self, engine_hash: EngineHash, block_hash: BlockHash, parent: BlockHash | None
    ) -> set[BlockHash]:
        """Add one copy of a block. Return the blocks for which `can_resume` may have changed."""
        if block_hash in self._blocks:
            self._blocks[block_hash].copies += 1
        else:
            self._blocks[block_hash] = _GroupBlock(block_hash, parent)
            self._children[parent].add(block_hash)
        self._by_engine_hash.setdefault(engine_hash, []).append(self._blocks[block_hash])
        return self._update_run_lengths([block_hash])

    def remove(self, engine_hash: EngineHash) -> set[BlockHash]:
        """Remove one copy of a block. Return the blocks for which `can_resume` may have changed."""
        if engine_hash not in self._by_engine_hash:
            return set()
        block = self._by_engine_hash[engine_hash].pop()
        if not self._by_engine_hash[engine_hash]:
            del self._by_engine_hash[engine_hash]
        block.copies -= 1
        if block.copies:
            return set()
        del self._blocks[block.hash]
        self._children[block.parent].remove(block.hash)
        if not self._children[block.parent]:
            del self._children[block.parent]
        return {block.hash} | self._update_run_lengths(self._children.get(block.hash, ()))

    def _update_run_lengths(self, hashes: Iterable[BlockHash]) -> set[BlockHash]:
        """Recount these blocks, and their descendants while counts change. Return the changed."""
        pending, changed = list(hashes), set()
        while pending:
            block = self._blocks[pending.pop()]
            if block.parent is None:  # a window that reaches the prompt's start needs no more
                run_length = self._needed_blocks
            else:
                parent = self._blocks.get(block.parent)
                run_length = min(self._needed_blocks, parent.run_length + 1 if parent else 1)
            if run_length != block.run_length:
                block.run_length = run_length
                changed.add(block.hash)
                pending += self._children.get(block.hash, ())
        return changed


class CheckpointTracker:
    """Derives one rank's checkpoints from the events of its KV cache groups."""

    def __init__(self, needed_blocks: Mapping[int, int]) -> None:
        """`needed_blocks` maps a group's index to the number of blocks that its state covers."""
        self._needed_blocks = needed_blocks
        self.clear()

    def clear(self) -> None:
        self._groups = {n: _LayerGroup(needed) for n, needed in self._needed_blocks.items()}
        self._parents: dict[BlockHash, BlockHash | None] = {}
        self._checkpoints: set[BlockHash] = set()
        self._maybe_changed: set[BlockHash] = set()

    def tracks_group(self, group: int | None) -> bool:
        return group in self._groups

    def record_parents(self, parent: BlockHash | None, hashes: list[BlockHash]) -> None:
        """Record the order of consecutive blocks that the full-attention group has stored.

        The other groups' events cannot give this order, because they skip blocks without saying so.
        """
        self._parents.update(zip(hashes, [parent, *hashes], strict=False))

    def forget_parents(self, hashes: Iterable[BlockHash]) -> None:
        """Forget the order of blocks that the full-attention group has evicted."""
        for block_hash in hashes:
            self._parents.pop(block_hash, None)

    def store(self, group: int, engine_hash: EngineHash, block_hash: BlockHash) -> None:
        """Record that a group holds a block. A block with no recorded parent is ignored."""
        if block_hash in self._parents:
            parent = self._parents[block_hash]
            self._maybe_changed |= self._groups[group].store(engine_hash, block_hash, parent)

    def remove(self, group: int, engine_hash: EngineHash) -> None:
        self._maybe_changed |= self._groups[group].remove(engine_hash)

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """Return the checkpoints that were gained and those that were lost since the last call."""
        changed, self._maybe_changed = self._maybe_changed, set()
        groups = self._groups.values()
        resumable = {block for block in changed if all(g.can_resume(block) for g in groups)}
        gained, lost = resumable - self._checkpoints, (changed - resumable) & self._checkpoints
        self._checkpoints |= gained
        self._checkpoints -= lost
        return list(gained), list(lost)
