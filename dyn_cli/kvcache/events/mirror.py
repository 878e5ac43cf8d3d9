"""The blocks that one rank holds, kept up from its events."""

from collections import defaultdict
from collections.abc import Iterable

from dyn_cli.core.blocks import BlockHash, CacheEvent, Cleared, Removed, Stored, Tier


class CacheMirror:
    def __init__(self) -> None:
        self._held: defaultdict[Tier, set[BlockHash]] = defaultdict(set)
        self._checkpoints: set[BlockHash] = set()

    def __len__(self) -> int:
        return sum(map(len, self._held.values()))

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            match event:
                case Stored(hashes, tier, checkpoints):
                    self._held[tier].update(hashes)
                    self._checkpoints.update(checkpoints)
                case Removed(hashes, tier, checkpoints):
                    self._held[tier].difference_update(hashes)
                    self._checkpoints.difference_update(checkpoints)
                case Cleared():
                    self._held.clear()
                    self._checkpoints.clear()

    def snapshot(self) -> list[CacheEvent]:
        """The events that bring an empty mirror to this one's state."""
        events: list[CacheEvent] = [Stored(list(held), tier) for tier, held in self._held.items()]
        if self._checkpoints:
            events.append(Stored([], checkpoints=list(self._checkpoints)))
        return events
