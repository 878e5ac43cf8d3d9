"""The host tier's memory, which the leader shares with its ranks."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path


class SharedHostBuffer:
    """Each rank has a region of its own, which it can pin, with its part of every slot."""

    def __init__(self, slots: int, bytes_by_rank: Sequence[int]) -> None:
        self._bytes_by_rank = bytes_by_rank
        regions = (-(-slots * size // mmap.PAGESIZE) * mmap.PAGESIZE for size in bytes_by_rank)
        *self.offsets, total = accumulate(regions, initial=0)
        # Unlike a file in /dev/shm, this has no name to leak and no quota of a container's.
        self.descriptor = os.memfd_create("dyn-kv-host")
        os.ftruncate(self.descriptor, total)
        self._memory = memoryview(mmap.mmap(self.descriptor, total))

    def parts(self, slot: int) -> list[memoryview]:
        return [
            self._memory[offset + slot * size : offset + (slot + 1) * size]
            for offset, size in zip(self.offsets, self._bytes_by_rank, strict=True)
        ]

    def close(self) -> None:
        """The memory goes with its last view."""
        os.close(self.descriptor)


_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def read_available_memory() -> int:
    """The system grants more than it has, and kills a process once that is used."""
    return min(_bounds(), default=2**63)


def _bounds() -> Iterator[int]:
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text()):
            yield int(found[1]) * 1024
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # no container, or no limit
            yield int(Path(name).read_text())
