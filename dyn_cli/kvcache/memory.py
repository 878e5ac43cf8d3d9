"""How much host memory there is to be had."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> int:
    """The system grants more than it has, and kills a process once that is used."""
    return min(_bounds(), default=2**63)


def _bounds() -> Iterator[int]:
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text()):
            yield int(found[1]) * 1024
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # no container, or no limit
            yield int(Path(name).read_text())
