"""The command that `dyn run` runs beside its tree."""

import asyncio
from collections.abc import Mapping

from dyn_cli.ipc.admin import ServerInfo
from dyn_cli.process.managed import ManagedProcess

_OWN_CTRL_C_S = 1  # from a terminal, it has had that signal too
_GRACE_S = 10


async def run_guest(command: str, tree: ServerInfo, environ: Mapping[str, str]) -> int:
    """Its exit status, as a shell gives it. However this ends, none of its processes is left."""
    key = tree.api_key or "unused"  # clients refuse to start without one
    env = {
        **environ,
        "DYN_URL": tree.url,
        "OPENAI_BASE_URL": f"{tree.url}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": tree.url,
        "ANTHROPIC_API_KEY": key,
    }
    process = await ManagedProcess.spawn(["/bin/sh", "-c", command], env=env, attached=True)
    ended = asyncio.ensure_future(process.wait())
    try:
        status = await asyncio.shield(ended)
    except asyncio.CancelledError:
        await asyncio.wait([ended], timeout=_OWN_CTRL_C_S)
        process.terminate()
        await asyncio.wait([ended], timeout=_GRACE_S)
        raise
    finally:
        process.kill()
        await ended
    return status if status >= 0 else 128 - status
