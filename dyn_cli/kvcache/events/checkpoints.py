"""Finds the blocks from which a hybrid model can resume.

Full-attention layers keep every block of a prefix. Sliding-window and Mamba layers keep their state
only at a few positions, which vLLM calls checkpoints. A cached prefix can be reused only up to its
last checkpoint.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dyn_cli.core.blocks import BlockHash
from dyn_cli.kvcache.events.translation import EngineHash


@dataclass(slots=True)
class _Block:
    hash: BlockHash
    parent: BlockHash | None
    copies: int = 1
    run: int = 0
    """How many adjacent blocks end here, counted up to the number that resuming needs."""


class _LayerGroup:
    """The blocks that one KV cache group of sliding-window or Mamba layers holds."""

    def __init__(self, needed_blocks: int) -> None:
        self._needed = needed_blocks
        self._by_engine_hash: dict[EngineHash, list[_Block]] = {}  # once for each copy
        self._blocks: dict[BlockHash, _Block] = {}
        self._children: defaultdict[BlockHash | None, set[BlockHash]] = defaultdict(set)

    def can_resume(self, block_hash: BlockHash) -> bool:
        return block_hash in self._blocks and self._blocks[block_hash].run == self._needed

    def store(
        self, theirs: EngineHash, ours: BlockHash, parent: BlockHash | None
    ) -> set[BlockHash]:
        """Return the blocks for which `can_resume` may have changed."""
        if ours in self._blocks:
            self._blocks[ours].copies += 1
        else:
            self._blocks[ours] = _Block(ours, parent)
            self._children[parent].add(ours)
        self._by_engine_hash.setdefault(theirs, []).append(self._blocks[ours])
        return self._recount([ours])

    def remove(self, theirs: EngineHash) -> set[BlockHash]:
        """Return the blocks for which `can_resume` may have changed."""
        if theirs not in self._by_engine_hash:
            return set()
        block = self._by_engine_hash[theirs].pop()
        if not self._by_engine_hash[theirs]:
            del self._by_engine_hash[theirs]
        block.copies -= 1
        if block.copies:
            return set()
        del self._blocks[block.hash]
        self._children[block.parent].remove(block.hash)
        if not self._children[block.parent]:
            del self._children[block.parent]
        return {block.hash} | self._recount(self._children.get(block.hash, ()))

    def _recount(self, hashes: Iterable[BlockHash]) -> set[BlockHash]:
        pending, changed = list(hashes), set()
        while pending:
            block = self._blocks[pending.pop()]
            if block.parent is None:  # a window that reaches the prompt's start needs no more
                run = self._needed
            else:
                before = self._blocks.get(block.parent)
                run = min(self._needed, before.run + 1 if before else 1)
            if run != block.run:
                block.run = run
                changed.add(block.hash)
                pending += self._children.get(block.hash, ())
        return changed


class CheckpointTracker:
    """Follows one rank. A block is a checkpoint while every group can resume at its end."""

    def __init__(self, needed_blocks: Mapping[int, int]) -> None:
        """`needed_blocks` has, for each group's index, how many blocks its state covers."""
        self._needed_blocks = needed_blocks
        self.clear()

    def clear(self) -> None:
        self._groups = {n: _LayerGroup(needed) for n, needed in self._needed_blocks.items()}
        self._parents: dict[BlockHash, BlockHash | None] = {}
        self._checkpoints: set[BlockHash] = set()
        self._changed: set[BlockHash] = set()

    def follows(self, group: int | None) -> bool:
        return group in self._groups

    def learn_chain(self, parent: BlockHash | None, hashes: list[BlockHash]) -> None:
        """Note the order of full-attention blocks. Other groups' events leave gaps unmarked."""
        self._parents.update(zip(hashes, [parent, *hashes], strict=False))

    def forget_chain(self, hashes: Iterable[BlockHash]) -> None:
        for block_hash in hashes:
            self._parents.pop(block_hash, None)

    def store(self, group: int, theirs: EngineHash, ours: BlockHash) -> None:
        if ours in self._parents:
            self._changed |= self._groups[group].store(theirs, ours, self._parents[ours])

    def remove(self, group: int, theirs: EngineHash) -> None:
        self._changed |= self._groups[group].remove(theirs)

    def take_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        """Return the checkpoints that were gained and those that were lost since the last call."""
        changed, self._changed = self._changed, set()
        usable = {h for h in changed if all(g.can_resume(h) for g in self._groups.values())}
        gained, lost = usable - self._checkpoints, (changed - usable) & self._checkpoints
        self._checkpoints |= gained
        self._checkpoints -= lost
        return list(gained), list(lost)
