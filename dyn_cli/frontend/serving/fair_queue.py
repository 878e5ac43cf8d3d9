"""The queue in which new sequences wait while every rank is full."""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

Entry = TypeVar("Entry")
QueueOrder = tuple[int, float]
"""An entry's `priority`, and its time of arrival. The lowest goes first."""


class FairQueue(Generic[Entry]):
    """Takes turns between API keys, and serves each key's entries by priority and then by age.

    A priority counts only within its key, since any client can choose the lowest.
    """

    def __init__(self) -> None:
        self._heaps: dict[int, list[tuple[QueueOrder, int]]] = {}
        """Each key's orders and serial numbers. The first key is the one whose turn it is."""
        self._entries: dict[int, Entry] = {}
        self._numbers: dict[Entry, int] = {}
        self._counter = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(list(self._numbers))

    def add(self, entry: Entry, api_key_index: int, order: QueueOrder) -> None:
        number = self._numbers[entry] = next(self._counter)
        self._entries[number] = entry
        heapq.heappush(self._heaps.setdefault(api_key_index, []), (order, number))

    def discard(self, entry: Entry) -> None:
        number = self._numbers.pop(entry, None)
        if number is None:
            return
        del self._entries[number]
        # The heaps keep the numbers of discarded entries, until those are the majority.
        if sum(map(len, self._heaps.values())) > 2 * len(self._entries):
            for heap in self._heaps.values():
                heap[:] = sorted(item for item in heap if item[1] in self._entries)

    def pop(self) -> Entry:
        """Remove and return the entry whose turn it is. The queue must not be empty."""
        while True:
            key = next(iter(self._heaps))
            heap = self._heaps.pop(key)
            while heap:
                entry = self._entries.pop(heapq.heappop(heap)[1], None)
                if entry is not None:
                    del self._numbers[entry]
                    self._heaps[key] = heap
                    return entry
