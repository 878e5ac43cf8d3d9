"""Allocation of GPUs to workers, or of CPU cores to workers that use no GPU."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, pairwise

from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.gpu_request import GpuRequest
from dyn_cli.launcher.devices.machine import Machine

GpuDemand = Mapping[GpuRequest, int]
"""The desired number of workers for each pool, by the pool's GPU request."""

_SUGGESTED_TOTAL_FRACTION = 0.9  # leaves room for each process's CUDA context


@dataclass(frozen=True, slots=True, eq=False)
class Placement:
    """The GPUs or cores of one worker, with the environment variables that confine it to them."""

    summary: str
    """A phrase for the log, such as `GPU 0,1`."""
    cores: Sequence[int] = ()
    """The cores to which the worker is pinned. If this is empty, it may use any."""
    env: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    request: GpuRequest = field(default_factory=lambda: GpuRequest("", 0))


UNRESTRICTED = Placement("")
"""The placement of a process that is confined to no particular GPUs or cores."""


class DeviceAllocator:
    """The record of which GPUs and cores are in use, and the choice of them for a new worker.

    Pools that name a GPU in `--dyn-gpus` may share it. The other pools get GPUs that no pool names,
    and never share them.
    """

    def __init__(self, machine: Machine, environ: Mapping[str, str]) -> None:
        self._machine = machine
        self._threads = environ.get("OMP_NUM_THREADS")
        self._allocated: list[Placement] = []
        self._sleeping: dict[GpuRequest, Sequence[str]] = {}
        """The GPUs of each pool's sleeping worker. They are free, but it can wake nowhere else."""

    def check(self, demand: GpuDemand) -> None:
        """Raise `ConfigError` if these workers could not all run on this machine at once."""
        self._check_count(demand)
        planned = self._plan(demand)
        for gpu in self._machine.gpus:
            _check_memory(gpu, _list_requests_on(gpu, planned))

    def has_room(self, request: GpuRequest, demand: GpuDemand) -> bool:
        """Return whether one more worker of a pool can start beside the running workers."""
        if not request.groups:
            return request.count <= len(self._list_free_gpus(demand))
        planned = self._plan(demand)
        for gpu in self._find_next_group(request, demand):
            sharers = [*_list_requests_on(gpu, self._allocated), request]
            if not _may_share(gpu, request, self._allocated):
                return False
            # If a worker's memory use is unknown, allow no more workers on the GPU than the user
            # has planned for it.
            is_known = all(sharer.memory_fraction for sharer in sharers)
            if not is_known and len(sharers) > max(1, len(_list_requests_on(gpu, planned))):
                return False
        return True

    def list_usable_gpus(self, request: GpuRequest, demand: GpuDemand) -> set[str]:
        """Return the GPUs that a pool's next worker could get, whether or not they are free."""
        if request.groups:
            return set(self._find_next_group(request, demand))
        return set(self._machine.gpus) - _collect_named_gpus(demand)

    def allocate(
        self, request: GpuRequest, demand: GpuDemand, leaving: Placement | None = None
    ) -> Placement:
        """Place one worker. The cores of a worker that is `leaving` count as free."""
        if request.groups:
            placement = self._place_on_gpus(self._find_next_group(request, demand), request)
        elif request.count:
            placement = self._place_on_gpus(self._choose_free_gpus(request, demand), request)
        else:
            placement = self._place_on_cores(_count_cpu_workers(demand), leaving)
        self._allocated.append(placement)
        self._sleeping.pop(request, None)
        return placement

    def predict(
        self, request: GpuRequest, demand: GpuDemand, evictable: Sequence[Placement]
    ) -> Placement:
        """Return the next worker's placement. If there is no room, `evictable` counts as free."""
        trial, gone = copy(self), () if self.has_room(request, demand) else evictable
        trial._allocated = [each for each in self._allocated if each not in gone]
        trial._sleeping = dict(self._sleeping)
        return trial.allocate(request, demand)

    def release(self, placement: Placement, *, is_asleep: bool = False) -> None:
        self._allocated.remove(placement)
        if is_asleep:
            self._sleeping[placement.request] = placement.gpus

    def has_too_few_cores(self, placement: Placement, demand: GpuDemand) -> bool:
        """Return whether a worker's cores were cut to fit more workers than `demand` has."""
        fair_share = len(self._machine.cores) // max(1, _count_cpu_workers(demand))
        return 0 < len(placement.cores) < fair_share

    def is_shared(self, placement: Placement) -> bool:
        """Return whether another worker uses any of the placement's GPUs."""
        return any(len(_list_requests_on(gpu, self._allocated)) > 1 for gpu in placement.gpus)

    def _plan(self, demand: GpuDemand) -> list[Placement]:
        """Return the placements on named GPUs once all of `demand` runs and the rest has stopped.

        Running workers keep their GPUs. New workers with the fewest choices are placed first.
        """
        named = Counter({request: n for request, n in demand.items() if request.groups})
        planned = [placement for placement in self._allocated if placement.request in named]
        missing = named - Counter(placement.request for placement in planned)
        for request in sorted(missing.elements(), key=lambda request: len(request.groups)):
            planned.append(self._place_on_gpus(self._choose_group(request, planned), request))
        return planned

    def _find_next_group(self, request: GpuRequest, demand: GpuDemand) -> Sequence[str]:
        """Return the named GPUs that a pool's next worker gets."""
        for placement in self._plan(demand):
            if placement.request is request and placement not in self._allocated:
                return placement.gpus
        return self._choose_group(request, self._allocated)

    def _check_count(self, demand: GpuDemand) -> None:
        needs = [(n, each.count) for each, n in demand.items() if each.count and not each.groups]
        total, named = sum(workers * gpus for workers, gpus in needs), _collect_named_gpus(demand)
        if total > len(self._machine.gpus) - len(named):
            parts = " + ".join(f"{workers} x {gpus}" for workers, gpus in needs if workers)
            reserved = f", of which other pools name {len(named)}" if named else ""
            raise ConfigError(
                f"Too few GPUs: {total} needed ({parts} per worker), {len(self._machine.gpus)} "
                f"visible{reserved}. Lower --dyn-workers or the engine's parallel sizes, list more "
                f"in {self._machine.gpu_variable}, or let workers share GPUs with --dyn-gpus."
            )

    def _choose_group(self, request: GpuRequest, planned: Sequence[Placement]) -> Sequence[str]:
        """Spread a pool evenly over its groups. A group that is listed twice gets twice as many."""

        def rate_crowding(group: Sequence[str]) -> tuple[int, bool, int, int]:
            own = sum(p.request is request and p.gpus == group for p in planned)
            is_full = not all(_may_share(gpu, request, planned) for gpu in group)
            later, now = (
                sum(len(_list_requests_on(gpu, placements)) for gpu in group)
                for placements in (planned, self._allocated)
            )
            return own // request.groups.count(group), is_full, later, now

        return min(request.groups, key=rate_crowding)

    def _choose_free_gpus(self, request: GpuRequest, demand: GpuDemand) -> list[str]:
        """Prefer the GPUs of the pool's sleeping worker, then those on which no worker sleeps."""
        own, slept_on = self._sleeping.get(request, ()), set(chain(*self._sleeping.values()))
        free = self._list_free_gpus(demand)
        chosen = sorted(free, key=lambda gpu: (gpu not in own, gpu in slept_on))[: request.count]
        return sorted(chosen, key=free.index)

    def _list_free_gpus(self, demand: GpuDemand) -> list[str]:
        busy = _collect_named_gpus(demand).union(*(placement.gpus for placement in self._allocated))
        return [gpu for gpu in self._machine.gpus if gpu not in busy]

    def _place_on_gpus(self, gpus: Sequence[str], request: GpuRequest) -> Placement:
        env = self._machine.build_environment(gpus)
        return Placement(f"GPU {','.join(gpus)}", env=env, gpus=gpus, request=request)

    def _place_on_cores(self, workers: int, leaving: Placement | None) -> Placement:
        """Split the cores evenly among `workers`, and pick the share that is least in use."""
        if workers <= 1:
            return UNRESTRICTED
        all_cores = self._machine.cores
        edges = (n * len(all_cores) // workers for n in range(workers + 1))
        shares = [all_cores[start : max(end, start + 1)] for start, end in pairwise(edges)]
        users = Counter(
            core for each in self._allocated if each is not leaving for core in each.cores
        )
        cores = min(shares, key=lambda share: sum(users[core] for core in share) / len(share))
        summary = f"core {cores[0]}" if len(cores) == 1 else f"{len(cores)} cores"
        return Placement(summary, cores, {"OMP_NUM_THREADS": self._threads or str(len(cores))})


def _count_cpu_workers(demand: GpuDemand) -> int:
    return sum(workers for request, workers in demand.items() if not request.count)


def _collect_named_gpus(demand: GpuDemand) -> set[str]:
    return {gpu for request in demand for group in request.groups for gpu in group}


def _list_requests_on(gpu: str, placements: Sequence[Placement]) -> list[GpuRequest]:
    return [placement.request for placement in placements if gpu in placement.gpus]


def _may_share(gpu: str, request: GpuRequest, placements: Sequence[Placement]) -> bool:
    """Return whether a worker can join those on `gpu`: they all named it, and memory suffices."""
    others = _list_requests_on(gpu, placements)
    return all(other.groups for other in others) and _memory_fits([*others, request])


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
