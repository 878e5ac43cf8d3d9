"""The memory of the host tier, which the scheduler's process shares with the engine's ranks."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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


def read_total_memory() -> int:
    """Return the machine's physical memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def read_available_memory() -> int:
    """Return the lesser of the machine's available memory and the container's limit, in bytes.

    Check this before allocating. Linux grants more memory than it has, and kills a process later,
    when the pages are used.
    """
    return min(_iter_memory_limits(), default=2**63)


def _iter_memory_limits() -> Iterator[int]:
    with suppress(OSError):
        match = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
        if match:
            yield int(match[1]) * 1024
    for path in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # there is no container, or its limit is "max"
            yield int(Path(path).read_text())
