"""Gives each worker its own GPUs, or its share of the cores."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from dyn_cli.core.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Machine:
    gpus: Sequence[str]
    """As `CUDA_VISIBLE_DEVICES` names them: indices or UUIDs."""
    cores: Sequence[int]


@dataclass(frozen=True, slots=True)
class Placement:
    summary: str
    cores: Sequence[int] = ()
    """Empty means unrestricted."""
    env: Mapping[str, str] = field(default_factory=dict)


def inspect_machine(environ: Mapping[str, str]) -> Machine:
    return Machine(_visible_gpus(environ), usable_cores())


def usable_cores() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    return sorted(affinity(0))


def place(
    workers: int, gpus_per_worker: int, machine: Machine, environ: Mapping[str, str]
) -> list[Placement]:
    if gpus_per_worker:
        return _on_gpus(workers, gpus_per_worker, machine.gpus)
    if workers == 1:
        return [Placement("")]
    placements = []
    for n in range(workers):
        start, end = (k * len(machine.cores) // workers for k in (n, n + 1))
        cores = machine.cores[start : max(end, start + 1)]
        threads = {"OMP_NUM_THREADS": environ.get("OMP_NUM_THREADS", str(len(cores)))}
        summary = f"core {cores[0]}" if len(cores) == 1 else f"{len(cores)} cores"
        placements.append(Placement(summary, cores, threads))
    return placements


def _on_gpus(workers: int, per_worker: int, gpus: Sequence[str]) -> list[Placement]:
    if workers * per_worker > len(gpus):
        raise ConfigError(
            f"Too few GPUs: {workers * per_worker} needed ({workers} x {per_worker} per worker), "
            f"{len(gpus)} visible. Lower --dyn-workers or the engine's parallel sizes, or list "
            "more in CUDA_VISIBLE_DEVICES."
        )
    shares = (",".join(gpus[n * per_worker : (n + 1) * per_worker]) for n in range(workers))
    return [Placement(f"GPU {share}", env={"CUDA_VISIBLE_DEVICES": share}) for share in shares]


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
