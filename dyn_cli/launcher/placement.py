"""Gives each worker its own GPUs, or its share of the cores."""

import os
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from dyn_cli.core.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Machine:
    gpus: Sequence[str]
    """As `CUDA_VISIBLE_DEVICES` names them: indices or UUIDs."""
    cores: Sequence[int]


@dataclass(frozen=True, slots=True, eq=False)
class Placement:
    summary: str
    cores: Sequence[int] = ()
    """Empty means unrestricted."""
    env: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()


def inspect_machine(environ: Mapping[str, str]) -> Machine:
    return Machine(_visible_gpus(environ), usable_cores())


def usable_cores() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    return sorted(affinity(0))


class Places:
    """Which GPUs, and which shares of the cores, are taken."""

    def __init__(self, machine: Machine, environ: Mapping[str, str]) -> None:
        self._machine = machine
        self._threads = environ.get("OMP_NUM_THREADS")
        self._taken: list[Placement] = []

    def check(self, needs: Sequence[tuple[int, int]]) -> None:
        """Each is a number of workers, with the GPUs of one."""
        if (total := sum(workers * gpus for workers, gpus in needs)) > len(self._machine.gpus):
            parts = " + ".join(f"{workers} x {gpus}" for workers, gpus in needs if gpus)
            raise ConfigError(
                f"Too few GPUs: {total} needed ({parts} per worker), {len(self._machine.gpus)} "
                "visible. Lower --dyn-workers or the engine's parallel sizes, or list more in "
                "CUDA_VISIBLE_DEVICES."
            )

    def has_room(self, gpus: int) -> bool:
        return gpus <= len(self._free_gpus())

    def take(self, gpus: int, cpu_workers: int, leaving: Placement | None = None) -> Placement:
        """`cpu_workers` will share the cores. The share of one that is `leaving` counts as free."""
        if gpus:
            listed = ",".join(mine := self._free_gpus()[:gpus])
            placement = Placement(f"GPU {listed}", env={"CUDA_VISIBLE_DEVICES": listed}, gpus=mine)
        else:
            placement = self._on_cores(cpu_workers, leaving)
        self._taken.append(placement)
        return placement

    def give_back(self, placement: Placement) -> None:
        self._taken.remove(placement)

    def _free_gpus(self) -> list[str]:
        taken = {gpu for placement in self._taken for gpu in placement.gpus}
        return [gpu for gpu in self._machine.gpus if gpu not in taken]

    def _on_cores(self, workers: int, leaving: Placement | None) -> Placement:
        if workers == 1:
            return Placement("")
        every = self._machine.cores
        edges = (n * len(every) // workers for n in range(workers + 1))
        shares = [every[start : max(end, start + 1)] for start, end in pairwise(edges)]
        users = Counter(core for each in self._taken if each is not leaving for core in each.cores)
        cores = min(shares, key=lambda share: sum(users[core] for core in share) / len(share))
        summary = f"core {cores[0]}" if len(cores) == 1 else f"{len(cores)} cores"
        return Placement(summary, cores, {"OMP_NUM_THREADS": self._threads or str(len(cores))})


def _visible_gpus(environ: Mapping[str, str]) -> list[str]:
    if (listed := environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops reading at the first entry that is not a device, such as -1.
        names = map(str.strip, listed.split(","))
        valid = takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names)
        return list(dict.fromkeys(valid))
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        result = subprocess.run(query, capture_output=True, check=True, env=environ, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return result.stdout.decode().split()
