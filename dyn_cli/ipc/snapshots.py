"""The exchange of status snapshots between frontends. Each connection carries one snapshot."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from dyn_cli.core.errors import LinkError
from dyn_cli.core.tasks import wait_all
from dyn_cli.ipc.channel import MessageChannel, encode_frame
from dyn_cli.ipc.status import FrontendSnapshot
from dyn_cli.ipc.unix_server import serve_unix_socket

_TIMEOUT_S = 2


@asynccontextmanager
async def serve_snapshots(
    address: str, take_snapshot: Callable[[], FrontendSnapshot]
) -> AsyncIterator[None]:
    """Send a fresh snapshot to every process that connects to `address` during the block."""

    def reply(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(encode_frame(take_snapshot()))
        writer.close()

    async with serve_unix_socket(address, reply):
        yield


async def gather_snapshots(addresses: Iterable[str]) -> list[FrontendSnapshot]:
    """Return the snapshots of the frontends at `addresses`, leaving out any that do not reply."""
    return list(filter(None, await wait_all(*map(_fetch, addresses))))


async def _fetch(address: str) -> FrontendSnapshot | None:
    with suppress(OSError, LinkError):
        async with asyncio.timeout(_TIMEOUT_S):
            channel: MessageChannel[FrontendSnapshot, None] = MessageChannel(
                *await asyncio.open_unix_connection(address), FrontendSnapshot
            )
            try:
                return await channel.receive()
            finally:
                await channel.close()
    return None
