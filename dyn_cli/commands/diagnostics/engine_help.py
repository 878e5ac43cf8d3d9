"""An engine's own flags, for `dyn serve --help --backend NAME`."""

import asyncio
from collections.abc import Mapping

from dyn_cli.backends.registry import load_backend
from dyn_cli.ipc.control import EngineFlagsHelp
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.process_manager import open_process_manager
from dyn_cli.worker.jobs import ProbeJob


def engine_help(backend: str, python: str | None, environ: Mapping[str, str]) -> str:
    interpreter = Interpreter.find(python)
    interpreter.require(load_backend(backend))
    job = ProbeJob(backend=backend, engine_args=[], visible_gpus=0, only_help=True)

    async def ask() -> str:
        with open_run_dir(None) as files:
            async with open_process_manager(files, Console(), environ) as children:
                module = "dyn_cli.worker.subprocesses.probe"
                return (
                    await children.ask(backend, module, job, EngineFlagsHelp, interpreter.path)
                ).text

    return asyncio.run(ask())
