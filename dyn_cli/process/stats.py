"""What the system says of a silent process. Without /proc it says nothing."""

from pathlib import Path
from typing import NamedTuple

from dyn_cli.process.reaper import descendants


class ProcessStats(NamedTuple):
    state: str = ""
    cpu_ticks: int = 0

    def is_busy_since(self, earlier: "ProcessStats") -> bool:
        """It has computed, or it waits for a core or a disk."""
        return self.state in ("R", "D") or self.cpu_ticks > earlier.cpu_ticks


def read_process_stats(pid: int | None) -> ProcessStats:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return ProcessStats(fields[0].decode(), int(fields[11]) + int(fields[12]))
    except (OSError, IndexError):
        return ProcessStats()


def find_stopped_descendant() -> int | None:
    return next((pid for pid in descendants() if read_process_stats(pid).state == "T"), None)
