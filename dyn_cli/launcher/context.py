"""The settings and resources that all parts of a launcher share."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.tasks import TaskSet
from dyn_cli.launcher.admin.run_dir import RunDir
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.process_manager import ProcessManager, open_process_manager


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchContext:
    """The settings of one launch, the machine that it runs on, and the resources that it owns."""

    settings: ServerSettings
    """The settings at launch. A reload changes only the pools, and does not update this."""
    environ: Mapping[str, str]
    machine: Machine
    console: Console
    run_dir: RunDir
    processes: ProcessManager
    tasks: TaskSet


@asynccontextmanager
async def open_launch_context(
    settings: ServerSettings,
    environ: Mapping[str, str],
    machine: Machine,
    console: Console,
    run_dir: RunDir,
) -> AsyncIterator[LaunchContext]:
    """Yield a context. Leaving the block cancels its tasks, and then kills its processes."""
    timeout_s = settings.fault_tolerance.stall_timeout_s
    async with (
        open_process_manager(run_dir, console, environ, stall_timeout_s=timeout_s) as processes,
        TaskSet() as tasks,
    ):
        yield LaunchContext(
            settings=settings,
            environ=environ,
            machine=machine,
            console=console,
            run_dir=run_dir,
            processes=processes,
            tasks=tasks,
        )
