"""The memory and CPU time that this process may use, which a container's cgroup may limit."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
_MEMORY_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")  # cgroup v2 and v1


def read_total_memory(cgroup: Path = CGROUP) -> int:
    """Return the lesser of the machine's physical memory and the container's limit, in bytes."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_iter_memory_limits(cgroup)])


def read_available_memory() -> int:
    """Return the lesser of the machine's available memory and the container's limit, in bytes.

    Check this before allocating. Linux grants more memory than it has, and kills a process later,
    when the pages are used.
    """
    total = read_total_memory()
    with suppress(OSError):
        match = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
        if match:
            return min(total, int(match[1]) * 1024)
    return total


def read_cpu_quota(cgroup: Path = CGROUP) -> float | None:
    """Return the number of cores whose time the container may use, or None without a limit."""
    try:
        quota_us, period_us = map(int, (cgroup / "cpu.max").read_text().split())
    except (OSError, ValueError):  # without a limit, the quota is the word `max`
        return None
    return quota_us / period_us


def _iter_memory_limits(cgroup: Path) -> Iterator[int]:
    for name in _MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):  # there is no container, or its limit is `max`
            yield int((cgroup / name).read_text())
