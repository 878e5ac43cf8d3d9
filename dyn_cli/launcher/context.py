"""What a launch runs in."""

from collections.abc import Mapping
from dataclasses import dataclass

from dyn_cli.launcher.admin.run_dir import RunFiles
from dyn_cli.launcher.console.plain import Display
from dyn_cli.launcher.devices.machine import Machine


@dataclass(frozen=True, slots=True, kw_only=True)
class Surroundings:
    files: RunFiles
    display: Display
    machine: Machine
    environ: Mapping[str, str]
