"""The memory of the host tier, which the scheduler's process shares with the engine's ranks."""

import mmap
import os
from collections.abc import Sequence
from itertools import accumulate


class SharedHostBuffer:
    """Shared memory with room for one block in each slot.

    Every parallel rank holds a part of each block. A rank's parts of all slots lie together in one
    page-aligned region, so that the rank can map and pin that region alone.
    """

    def __init__(self, num_slots: int, block_bytes_by_rank: Sequence[int]) -> None:
        self._block_bytes_by_rank = block_bytes_by_rank
        region_pages = (-(-num_slots * size // mmap.PAGESIZE) for size in block_bytes_by_rank)
        region_bytes = (pages * mmap.PAGESIZE for pages in region_pages)
        *self.region_offsets, total_bytes = accumulate(region_bytes, initial=0)
        # Unlike a file in /dev/shm, a memfd cannot outlive a crash or hit a container's shm limit.
        self.descriptor = os.memfd_create("dyn-kv-host")
        os.ftruncate(self.descriptor, total_bytes)
        self._memory = memoryview(mmap.mmap(self.descriptor, total_bytes))

    def get_slot_views(self, slot: int) -> list[memoryview]:
        """Return each rank's part of a slot, in rank order."""
        return [
            self._memory[offset + slot * size : offset + (slot + 1) * size]
            for offset, size in zip(self.region_offsets, self._block_bytes_by_rank, strict=True)
        ]

    def close(self) -> None:
        """Close the descriptor. The memory is freed once no process has it mapped."""
        os.close(self.descriptor)
