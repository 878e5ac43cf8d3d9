"""Detection of the GPUs and CPU cores that this process may use."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"
HIP_VARIABLE = "HIP_VISIBLE_DEVICES"
ROCR_VARIABLE = "ROCR_VISIBLE_DEVICES"
_ORDER_VARIABLE = "CUDA_DEVICE_ORDER"


@dataclass(frozen=True, slots=True)
class Machine:
    """The GPUs and CPU cores that are available to a launcher."""

    gpus: Sequence[str]
    """The visible GPUs, as indices or UUIDs."""
    cores: Sequence[int]
    gpu_variable: str = CUDA_VARIABLE
    """The environment variable in which the entries of `gpus` select a device."""
    has_hip_variable: bool = False
    needs_pci_order: bool = False
    """Whether `gpus` has nvidia-smi's indices. By default, CUDA numbers the fastest GPU first."""

    def build_environment(self, gpus: Sequence[str]) -> dict[str, str]:
        """Return the environment variables that limit a worker to `gpus`."""
        listed = ",".join(gpus)
        env = {self.gpu_variable: listed}
        if self.gpu_variable == ROCR_VARIABLE:
            # HIP counts within the devices that ROCR_VISIBLE_DEVICES leaves.
            listed = ",".join(map(str, range(len(gpus))))
        env[CUDA_VARIABLE] = listed
        if self.gpu_variable != CUDA_VARIABLE or self.has_hip_variable:
            env[HIP_VARIABLE] = listed  # vLLM for ROCm fails on import if the two differ
        if self.needs_pci_order:
            env[_ORDER_VARIABLE] = "PCI_BUS_ID"
        return env


def inspect_machine(environ: Mapping[str, str]) -> Machine:
    """Find the usable cores, and the GPUs that the environment or the drivers list."""
    variable, gpus = _find_gpus(environ)
    has_users_order = CUDA_VARIABLE in environ or _ORDER_VARIABLE in environ
    return Machine(
        gpus,
        list_usable_cores(),
        variable,
        has_hip_variable=bool(environ.get(HIP_VARIABLE)),
        needs_pci_order=variable == CUDA_VARIABLE and not has_users_order,
    )


def list_usable_cores() -> list[int]:
    """Return the cores in this process's affinity mask."""
    affinity = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
    return sorted(affinity(0))


def _find_gpus(environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """Return the environment variable that selects GPUs on this machine, and the visible GPUs."""
    # AMD's runtime prefers HIP_VISIBLE_DEVICES to CUDA_VISIBLE_DEVICES. NVIDIA's never reads it.
    if environ.get(HIP_VARIABLE) and not _list_nvidia_gpus(environ):
        return HIP_VARIABLE, _parse_devices(environ[HIP_VARIABLE])
    if CUDA_VARIABLE in environ:
        return CUDA_VARIABLE, _parse_devices(environ[CUDA_VARIABLE])
    nvidia_gpus = _list_nvidia_gpus(environ)
    if nvidia_gpus:
        return CUDA_VARIABLE, nvidia_gpus
    if ROCR_VARIABLE in environ:
        return ROCR_VARIABLE, _parse_devices(environ[ROCR_VARIABLE])
    amd_gpus = _list_amd_gpus(environ)
    return HIP_VARIABLE if amd_gpus else CUDA_VARIABLE, amd_gpus


def _parse_devices(listed: str) -> list[str]:
    # The drivers stop reading at the first entry that is not a device, such as -1.
    names = map(str.strip, listed.split(","))
    valid = takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names)
    return list(dict.fromkeys(valid))


def _list_nvidia_gpus(environ: Mapping[str, str]) -> list[str]:
    return _run_driver_tool(
        ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], environ
    ).split()


def _list_amd_gpus(environ: Mapping[str, str]) -> list[str]:
    try:
        return [
            str(row["gpu"])
            for row in json.loads(_run_driver_tool(["amd-smi", "list", "--json"], environ))
        ]
    except (ValueError, TypeError, KeyError):
        return []


def _run_driver_tool(command: Sequence[str], environ: Mapping[str, str]) -> str:
    """Return a driver tool's output, which is empty if the tool is missing or fails."""
    try:
        result = subprocess.run(command, capture_output=True, check=True, env=environ, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.decode()
