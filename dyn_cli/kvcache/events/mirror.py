"""A record of the blocks that one rank holds, kept current from its KV events.

Events only describe changes. A frontend that connects to a running worker has missed the earlier
ones, so the worker first sends it a snapshot of this record.
"""

from collections import defaultdict
from collections.abc import Iterable

from dyn_cli.core.blocks import (
    AllBlocksCleared,
    BlockHash,
    BlocksRemoved,
    BlocksStored,
    CacheEvent,
    CacheTier,
)


class CacheMirror:
    """The block hashes in each tier of one rank, and its checkpoints. `len` counts the blocks."""

    def __init__(self) -> None:
        self._blocks: defaultdict[CacheTier, set[BlockHash]] = defaultdict(set)
        self._checkpoints: set[BlockHash] = set()

    def __len__(self) -> int:
        return sum(map(len, self._blocks.values()))

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            match event:
                case BlocksStored(hashes, tier, checkpoints):
                    self._blocks[tier].update(hashes)
                    self._checkpoints.update(checkpoints)
                case BlocksRemoved(hashes, tier, checkpoints):
                    self._blocks[tier].difference_update(hashes)
                    self._checkpoints.difference_update(checkpoints)
                case AllBlocksCleared():
                    self._blocks.clear()
                    self._checkpoints.clear()

    def snapshot(self) -> list[CacheEvent]:
        """Return the events that bring an empty mirror, or a router's index, to this state."""
        events: list[CacheEvent] = [
            BlocksStored(list(hashes), tier) for tier, hashes in self._blocks.items()
        ]
        if self._checkpoints:
            events.append(BlocksStored([], checkpoints=list(self._checkpoints)))
        return events
