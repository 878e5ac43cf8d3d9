"""What a launch runs in."""

from collections.abc import Mapping
from dataclasses import dataclass

from dyn_cli.launcher.display import Display
from dyn_cli.launcher.machine import Machine
from dyn_cli.launcher.run_files import RunFiles


@dataclass(frozen=True, slots=True, kw_only=True)
class Surroundings:
    files: RunFiles
    display: Display
    machine: Machine
    environ: Mapping[str, str]
