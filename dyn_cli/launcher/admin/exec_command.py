"""The shell command that `dyn run --exec` runs while its server is up."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from dyn_cli.process.managed import ManagedProcess

_CTRL_C_GRACE_S = 1  # on a terminal, the command has received the Ctrl-C too and may be exiting
_SIGTERM_GRACE_S = 10


async def run_exec_command(command: str, env: Mapping[str, str]) -> int:
    """Run the command in the environment `env`, and return a shell's exit status.

    None of the command's processes survives this call, even if it is cancelled.
    """
    process = await ManagedProcess.spawn(["/bin/sh", "-c", command], env=env, attached=True)
    try:
        status = await process.wait()
    except asyncio.CancelledError:
        await _wait_up_to(process, _CTRL_C_GRACE_S)
        process.terminate()
        await _wait_up_to(process, _SIGTERM_GRACE_S)
        raise
    finally:
        process.kill()
        await process.wait()
    return status if status >= 0 else 128 - status


async def _wait_up_to(process: ManagedProcess, timeout_s: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), timeout_s)
