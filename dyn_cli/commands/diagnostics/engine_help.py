"""The help text for an engine's own flags, which `dyn serve --help --backend NAME` shows."""

import asyncio
from collections.abc import Mapping

from dyn_cli.backends.registry import load_backend
from dyn_cli.ipc.control import EngineFlagsHelp
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.process_manager import PROBE_MODULE, open_process_manager
from dyn_cli.worker.jobs import ProbeJob


def format_engine_help(backend: str, python: str | None, environ: Mapping[str, str]) -> str:
    """Return the help of the engine's argument parser, which runs in a child process."""
    interpreter = Interpreter.find(python)
    interpreter.require(load_backend(backend))
    job = ProbeJob(backend=backend, engine_args=[], visible_gpus=0, only_help=True)

    async def run_probe() -> EngineFlagsHelp:
        with open_run_dir(None) as run_dir:
            async with open_process_manager(run_dir, Console(), environ) as processes:
                return await processes.run_job(
                    backend, PROBE_MODULE, job, EngineFlagsHelp, interpreter.path
                )

    return asyncio.run(run_probe()).text
