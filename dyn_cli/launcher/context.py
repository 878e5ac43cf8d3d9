"""What a launch runs in."""

from collections.abc import Mapping
from dataclasses import dataclass

from dyn_cli.launcher.admin.run_dir import RunDir
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.devices.machine import Machine


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchContext:
    files: RunDir
    console: Console
    machine: Machine
    environ: Mapping[str, str]
