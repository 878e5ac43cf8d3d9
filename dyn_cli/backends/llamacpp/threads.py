"""Chooses how many threads compute a step.

ggml's threads spin while they wait for each other after every operator. So a thread too many costs
far more than its share: whenever one is not running, all the others burn their time.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from dyn_cli.process.limits import read_cpu_quota


def count_default_threads(environ: Mapping[str, str], sysfs: Path = Path("/sys")) -> int:
    """Return this process's physical cores, up to `OMP_NUM_THREADS` and its cgroup's CPU limit."""
    cores = {
        _read_text(sysfs / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    limits = [len(cores)]
    if environ.get("OMP_NUM_THREADS", "").isdecimal():
        limits.append(int(environ["OMP_NUM_THREADS"]))
    quota = read_cpu_quota(sysfs / "fs/cgroup")
    if quota is not None:
        limits.append(int(quota))
    return max(1, min(limits))


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
