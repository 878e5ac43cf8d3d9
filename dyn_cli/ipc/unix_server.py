"""A server on a Unix socket that comes back if a cleaner of temporary files deletes its file."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from dyn_cli.core.tasks import TaskSet, run_in_thread

AcceptConnection = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]

_CHECK_INTERVAL_S = 1


@asynccontextmanager
async def serve_unix_socket(
    path: str, accept: AcceptConnection, listener: socket.socket | None = None
) -> AsyncIterator[None]:
    """Pass each connection to `accept` during the block. `listener` may be bound to `path` already.

    The launcher is in charge of the socket's directory, and creates that again.
    """

    async def start(bound: socket.socket | None = None) -> asyncio.Server:
        bound = bound or await run_in_thread(_bind, path)
        return await asyncio.start_unix_server(accept, sock=bound, backlog=socket.SOMAXCONN)

    server = await start(listener)

    async def restore_forever() -> None:
        nonlocal server
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            if not await run_in_thread(os.path.exists, path):
                with suppress(OSError):  # the directory is still missing
                    previous, server = server, await start()
                    previous.close()

    try:
        async with TaskSet() as tasks:
            tasks.start(restore_forever())
            yield
    finally:
        server.close()


def _bind(path: str) -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(path)  # noqa: PTH108 (a crashed predecessor leaves its socket file)
    return socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
