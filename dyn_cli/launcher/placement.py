"""Gives each worker its GPUs, or its share of the cores."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.gpu_request import GpuRequest
from dyn_cli.launcher.machine import Machine

GpuDemand = Mapping[GpuRequest, int]
"""The number of workers that each pool should have."""

_SUGGESTED_TOTAL_FRACTION = 0.9  # leaves room for each process's CUDA context


@dataclass(frozen=True, slots=True, eq=False)
class Placement:
    summary: str
    cores: Sequence[int] = ()
    """Empty means unrestricted."""
    env: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    request: GpuRequest = field(default_factory=lambda: GpuRequest("", 0))


class Places:
    """Which GPUs, and which shares of the cores, are taken.

    Pools that name a GPU may share it. The other pools get GPUs that no pool names, one worker
    on each.
    """

    def __init__(self, machine: Machine, environ: Mapping[str, str]) -> None:
        self._machine = machine
        self._threads = environ.get("OMP_NUM_THREADS")
        self._taken: list[Placement] = []

    def check(self, demand: GpuDemand) -> None:
        """Raise `ConfigError` if these workers could not all run on this machine at once."""
        self._check_count(demand)
        planned = self._plan(demand)
        for gpu in self._machine.gpus:
            _check_memory(gpu, planned._requests_on(gpu))

    def has_room(self, request: GpuRequest, demand: GpuDemand) -> bool:
        """Whether one more worker of a pool can start beside those that run now."""
        if not request.groups:
            return request.count <= len(self._free_gpus(demand))
        planned = self._plan(demand)
        for gpu in self._choose_group(request):
            sharers = [*self._requests_on(gpu), request]
            if not self._may_share(gpu, request):
                return False
            # Memory use that the flags do not tell is trusted only as far as the user planned it.
            is_known = all(sharer.memory_fraction for sharer in sharers)
            if not is_known and len(sharers) > max(1, len(planned._requests_on(gpu))):
                return False
        return True

    def take(
        self, request: GpuRequest, demand: GpuDemand, leaving: Placement | None = None
    ) -> Placement:
        """Place one worker. The cores of a worker that is `leaving` count as free."""
        if request.groups:
            placement = self._on_gpus(self._choose_group(request), request)
        elif request.count:
            placement = self._on_gpus(self._free_gpus(demand)[: request.count], request)
        else:
            cpu_workers = sum(workers for each, workers in demand.items() if not each.count)
            placement = self._on_cores(cpu_workers, leaving)
        self._taken.append(placement)
        return placement

    def give_back(self, placement: Placement) -> None:
        self._taken.remove(placement)

    def is_shared(self, placement: Placement) -> bool:
        return any(len(self._requests_on(gpu)) > 1 for gpu in placement.gpus)

    def _plan(self, demand: GpuDemand) -> "Places":
        """Return where these workers would go on an empty machine."""
        planned = Places(self._machine, {})
        for request in Counter(demand).elements():
            planned.take(request, demand)
        return planned

    def _check_count(self, demand: GpuDemand) -> None:
        needs = [(n, each.count) for each, n in demand.items() if each.count and not each.groups]
        total, named = sum(workers * gpus for workers, gpus in needs), _named_gpus(demand)
        if total > len(self._machine.gpus) - len(named):
            parts = " + ".join(f"{workers} x {gpus}" for workers, gpus in needs)
            reserved = f", of which other pools name {len(named)}" if named else ""
            raise ConfigError(
                f"Too few GPUs: {total} needed ({parts} per worker), {len(self._machine.gpus)} "
                f"visible{reserved}. Lower --dyn-workers or the engine's parallel sizes, list more "
                f"in {self._machine.gpu_variable}, or let workers share GPUs with --dyn-gpus."
            )

    def _requests_on(self, gpu: str) -> list[GpuRequest]:
        return [placement.request for placement in self._taken if gpu in placement.gpus]

    def _may_share(self, gpu: str, request: GpuRequest) -> bool:
        others = self._requests_on(gpu)
        return all(other.groups for other in others) and _memory_fits([*others, request])

    def _choose_group(self, request: GpuRequest) -> Sequence[str]:
        """Spread a pool evenly over its groups. A group that is listed twice gets twice as many."""

        def crowding(group: Sequence[str]) -> tuple[float, bool, int]:
            own = sum(p.request is request and p.gpus == group for p in self._taken)
            is_full = not all(self._may_share(gpu, request) for gpu in group)
            everyone = sum(len(self._requests_on(gpu)) for gpu in group)
            return own // request.groups.count(group), is_full, everyone

        return min(request.groups, key=crowding)

    def _free_gpus(self, demand: GpuDemand) -> list[str]:
        named = _named_gpus(demand)
        return [g for g in self._machine.gpus if g not in named and not self._requests_on(g)]

    def _on_gpus(self, gpus: Sequence[str], request: GpuRequest) -> Placement:
        env = self._machine.environment_for(gpus)
        return Placement(f"GPU {','.join(gpus)}", env=env, gpus=gpus, request=request)

    def _on_cores(self, workers: int, leaving: Placement | None) -> Placement:
        if workers <= 1:
            return Placement("")
        every = self._machine.cores
        edges = (n * len(every) // workers for n in range(workers + 1))
        shares = [every[start : max(end, start + 1)] for start, end in pairwise(edges)]
        users = Counter(core for each in self._taken if each is not leaving for core in each.cores)
        cores = min(shares, key=lambda share: sum(users[core] for core in share) / len(share))
        summary = f"core {cores[0]}" if len(cores) == 1 else f"{len(cores)} cores"
        return Placement(summary, cores, {"OMP_NUM_THREADS": self._threads or str(len(cores))})


def _named_gpus(demand: GpuDemand) -> set[str]:
    return {gpu for request in demand for group in request.groups for gpu in group}


def _memory_fits(sharers: Sequence[GpuRequest]) -> bool:
    fractions = [sharer.memory_fraction or 0 for sharer in sharers]
    return len(sharers) == 1 or (max(fractions) < 1 and round(sum(fractions), 6) <= 1)


def _check_memory(gpu: str, sharers: Sequence[GpuRequest]) -> None:
    if not sharers or _memory_fits(sharers):
        return
    known = {sharer: n for sharer, n in Counter(sharers).items() if sharer.memory_fraction}
    claims = " and ".join(
        f"{workers} x {sharer.memory_fraction:.0%} (pool {sharer.pool})"
        for sharer, workers in known.items()
    )
    flags = " and ".join(dict.fromkeys(s.memory_flag or "the memory limit" for s in known))
    suggestion = math.floor(100 * _SUGGESTED_TOTAL_FRACTION / len(sharers)) / 100
    raise ConfigError(
        f"{len(sharers)} workers share GPU {gpu}, and their memory settings cannot fit: they take "
        f"{claims} of its memory. Set {flags} so that the total is below 1, for example to "
        f"{suggestion:g} for each worker, or name more GPUs in --dyn-gpus."
    )
