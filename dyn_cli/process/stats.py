"""The operating system's view of a process that has stopped responding."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dyn_cli.process.reaper import list_descendants


class ProcessStats(NamedTuple):
    """One sample of a process's scheduler state and CPU time."""

    is_active: bool = False
    """Whether the process is running, or is waiting for a core or a disk."""
    cpu_s: float = 0

    def is_busy_since(self, earlier: "ProcessStats") -> bool:
        """Return whether the process is active now, or has used the CPU since `earlier`."""
        return self.is_active or self.cpu_s > earlier.cpu_s


def read_process_stats(pid: int | None) -> ProcessStats:
    """Sample a process. A process that is unknown or gone counts as idle."""
    import psutil  # workers import this module, and an engine's environment may lack psutil

    if pid is None:
        return ProcessStats()
    try:
        process = psutil.Process(pid)
        status, cpu = process.status(), process.cpu_times()
    except psutil.Error:
        return ProcessStats()
    is_active = status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return ProcessStats(is_active, cpu.user + cpu.system)


def find_stopped_descendant(root: int | None = None) -> int | None:
    """Return the pid of a descendant that a signal has stopped, if there is one.

    Workers call this, so it reads /proc instead of using psutil. Without /proc it finds nothing.
    """
    return next(filter(_is_stopped, list_descendants(root)), None)


def has_stopped_process(root: int) -> bool:
    """Return whether a signal has stopped the process `root`, or any of its descendants."""
    return _is_stopped(root) or find_stopped_descendant(root) is not None


def _is_stopped(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" T ")
    return False
