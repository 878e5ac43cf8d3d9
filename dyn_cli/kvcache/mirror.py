"""The blocks that one rank holds, kept up from its events."""

from collections import defaultdict
from collections.abc import Iterable

from dyn_cli.core.blocks import BlockHash, CacheEvent, Cleared, Removed, Stored, Tier


class CacheMirror:
    def __init__(self) -> None:
        self._held: defaultdict[Tier, set[BlockHash]] = defaultdict(set)

    def __len__(self) -> int:
        return sum(map(len, self._held.values()))

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            match event:
                case Stored(hashes, tier):
                    self._held[tier].update(hashes)
                case Removed(hashes, tier):
                    self._held[tier].difference_update(hashes)
                case Cleared():
                    self._held.clear()

    def snapshot(self) -> list[CacheEvent]:
        """The events that bring an empty mirror to this one's state."""
        return [Stored(list(held), tier) for tier, held in self._held.items()]
