"""The set of blocks that one rank holds, kept up from its events."""

from collections.abc import Iterable

from dyn_cli.core.blocks import BlockHash, CacheEvent, Cleared, Removed, Stored


class CacheMirror:
    def __init__(self) -> None:
        self._held: set[BlockHash] = set()

    def __len__(self) -> int:
        return len(self._held)

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            match event:
                case Stored(hashes):
                    self._held.update(hashes)
                case Removed(hashes):
                    self._held.difference_update(hashes)
                case Cleared():
                    self._held.clear()

    def snapshot(self) -> list[CacheEvent]:
        """The events that bring an empty mirror to this one's state."""
        return [Stored(list(self._held))]
