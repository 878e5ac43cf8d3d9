"""How frontends' shares of the status travel: one frame on each connection."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from dyn_cli.core.errors import LinkError
from dyn_cli.core.tasks import together
from dyn_cli.ipc.channel import Channel, frame
from dyn_cli.ipc.status import Share

_TIMEOUT_S = 2


@asynccontextmanager
async def offering(address: str, share: Callable[[], Share]) -> AsyncIterator[None]:
    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(frame(share()))
        writer.close()

    server = await asyncio.start_unix_server(answer, address)
    try:
        yield
    finally:
        server.close()


async def gather_shares(addresses: Iterable[str]) -> list[Share]:
    """Of the frontends that answer."""
    return list(filter(None, await together(*map(_fetch, addresses))))


async def _fetch(address: str) -> Share | None:
    with suppress(OSError, LinkError):
        async with asyncio.timeout(_TIMEOUT_S):
            channel: Channel[Share, None] = Channel(
                *await asyncio.open_unix_connection(address), Share
            )
            try:
                return await channel.receive()
            finally:
                await channel.close()
    return None
