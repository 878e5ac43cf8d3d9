"""Keeps a long-running server's files from being lost to cleaners of temporary directories."""

import asyncio
import os
import time
from typing import NoReturn

from dyn_cli.core.errors import LaunchError
from dyn_cli.core.tasks import run_in_thread
from dyn_cli.launcher.admin.registry import ServerRegistry
from dyn_cli.launcher.admin.run_dir import RunDir
from dyn_cli.launcher.console.plain import Console

_CHECK_INTERVAL_S = 1
_TOUCH_INTERVAL_S = 3600


async def maintain_files(
    run_dir: RunDir, registry: ServerRegistry, name: str, console: Console
) -> NoReturn:
    """Restore the run directory and the server's record whenever they have been deleted."""
    touched_at, reported = time.monotonic(), None
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_S)
        problem = await run_in_thread(_restore, run_dir)
        if problem and problem != reported:
            console.warning(problem)
        reported = problem
        await run_in_thread(registry.restore_record, name, run_dir.admin_socket)
        if time.monotonic() - touched_at > _TOUCH_INTERVAL_S:
            await run_in_thread(run_dir.touch)
            touched_at = time.monotonic()


def _restore(run_dir: RunDir) -> str | None:
    """Restore the run directory, and return what the log should say about that."""
    was_deleted = not os.path.exists(run_dir.path)  # noqa: PTH110 (pathlib's version can raise)
    try:
        run_dir.restore()
    except LaunchError as error:
        return str(error)
    return f"{run_dir.path} was deleted, so dyn has created it again." if was_deleted else None
