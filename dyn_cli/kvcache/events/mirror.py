"""The blocks that one rank holds, kept up from its events."""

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
    def __init__(self) -> None:
        self._held: defaultdict[CacheTier, set[BlockHash]] = defaultdict(set)
        self._checkpoints: set[BlockHash] = set()

    def __len__(self) -> int:
        return sum(map(len, self._held.values()))

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            match event:
                case BlocksStored(hashes, tier, checkpoints):
                    self._held[tier].update(hashes)
                    self._checkpoints.update(checkpoints)
                case BlocksRemoved(hashes, tier, checkpoints):
                    self._held[tier].difference_update(hashes)
                    self._checkpoints.difference_update(checkpoints)
                case AllBlocksCleared():
                    self._held.clear()
                    self._checkpoints.clear()

    def snapshot(self) -> list[CacheEvent]:
        """The events that bring an empty mirror to this one's state."""
        events: list[CacheEvent] = [
            BlocksStored(list(held), tier) for tier, held in self._held.items()
        ]
        if self._checkpoints:
            events.append(BlocksStored([], checkpoints=list(self._checkpoints)))
        return events
