"""The GPUs that a pool's workers ask for, through `--dyn-gpus` and the engine's own flags."""

from collections.abc import Sequence
from dataclasses import dataclass

from dyn_cli.config.settings import PoolSettings
from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.machine import Machine


@dataclass(frozen=True, slots=True, eq=False)
class GpuRequest:
    """The GPUs that each worker of one pool needs. Requests compare by identity."""

    pool: str
    count: int
    """The number of GPUs for each worker, which is 0 for workers on the CPU."""
    groups: Sequence[Sequence[str]] = ()
    """The pool's named GPUs, in groups of `count`. If this is empty, any free GPUs will do."""
    memory_fraction: float | None = None
    """The share of each GPU's memory that a worker takes, if the engine's flags decide it."""
    memory_flag: str | None = None
    """The engine's flag that limits its GPU memory, for error messages."""


def resolve_gpu_request(pool: PoolSettings, probe: Probe, machine: Machine) -> GpuRequest:
    """Return a pool's request, after checking any named GPUs against the visible ones."""
    count = count_gpus_per_node(pool, probe)
    source, names = _find_named_gpus(pool, probe, machine)
    if not names:
        return GpuRequest(pool.name, count)
    for name in names:
        if name not in machine.gpus:
            raise ConfigError(
                f"{source} names GPU {name}, but the visible GPUs are: "
                f"{', '.join(machine.gpus) or 'none'}. Name GPUs from that list, or change "
                f"{machine.gpu_variable}."
            )
    if not count:
        raise ConfigError(
            f"{source} is set, but the engine uses no GPU with these flags. Remove the option, or "
            "change the engine's flags."
        )
    groups = [names[start : start + count] for start in range(0, len(names), count)]
    if any(len(set(group)) != count for group in groups):
        raise ConfigError(
            f"{source} lists {','.join(names)}, but each worker needs {count} different GPUs. "
            f"List the devices in groups of {count}, or change the engine's parallel sizes."
        )
    return GpuRequest(pool.name, count, groups, probe.gpu_memory_fraction, probe.gpu_memory_flag)


def count_gpus_per_node(pool: PoolSettings, probe: Probe) -> int:
    count, remainder = divmod(probe.gpus_per_worker, pool.nodes.count)
    if remainder:
        raise ConfigError(
            f"The engine's parallel sizes need {probe.gpus_per_worker} GPUs, which cannot be "
            f"divided evenly among --nnodes {pool.nodes.count}. Change one of them."
        )
    return count


def _find_named_gpus(
    pool: PoolSettings, probe: Probe, machine: Machine
) -> tuple[str, Sequence[str]]:
    """Return the option that names the pool's GPUs, as errors should show it, and those GPUs."""
    option = f"{pool.resolved['dyn-gpus'].origin}: --dyn-gpus"
    if not probe.devices:
        return option, pool.gpus
    flag = probe.devices_flag or "The engine's device flag"
    if pool.gpus:
        raise ConfigError(f"{option} and {flag} both choose the GPUs. Keep one.")
    names = []
    for device in probe.devices:
        if isinstance(device, int) and not 0 <= device < len(machine.gpus):
            raise ConfigError(
                f"{flag} asks for device {device}, but {len(machine.gpus)} GPUs are visible, "
                f"counted from 0. Lower it, or list more GPUs in {machine.gpu_variable}."
            )
        names.append(machine.gpus[device] if isinstance(device, int) else device)
    if pool.role in ("prefill", "decode"):  # The other role's workers need some of them.
        return flag, names
    # The engine's flag picks devices for the workers that start, and reserves no others.
    return flag, names[: pool.workers.high * probe.gpus_per_worker or None]
