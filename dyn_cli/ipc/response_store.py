"""The messages between a frontend and the launcher's store of Responses, and the frontend's client.

Responses and their items cross the socket as encoded JSON, which the launcher never parses.
"""

import asyncio
from typing import TypeAlias

from msgspec import Struct

from dyn_cli.core.errors import LinkError, ServiceUnavailable
from dyn_cli.ipc.channel import MAX_FRAME_BYTES, MessageChannel

MAX_RESPONSE_BYTES = MAX_FRAME_BYTES // 2
"""The size limit of one `StoredResponse`, which must fit in a frame."""

_MAX_CONNECTIONS = 8
_TIMEOUT_S = 10


class ResponseKey(Struct, frozen=True):
    """The name of a stored response. Only the API key that created a response can reach it."""

    api_key_index: int
    id: str


class StoredResponse(Struct, frozen=True):
    """A Response object, and the conversation that it ends."""

    body: bytes
    items: list[bytes]
    """Every item that the model saw, including those of earlier turns, and then its output."""
    num_input_items: int

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.items))


class SaveResponse(Struct, frozen=True, tag=True):
    """A request to store a response. It fails if the response is larger than the whole store."""

    key: ResponseKey
    response: StoredResponse


class LoadResponse(Struct, frozen=True, tag=True):
    """A request for a stored response. It fails if there is none with this key."""

    key: ResponseKey
    with_items: bool


class DeleteResponse(Struct, frozen=True, tag=True):
    """A request to remove a stored response. It fails if there is none with this key."""

    key: ResponseKey


StoreRequest = SaveResponse | LoadResponse | DeleteResponse


class StoreReply(Struct, frozen=True):
    """The reply to any `StoreRequest`."""

    succeeded: bool
    response: StoredResponse | None = None


_Connection: TypeAlias = MessageChannel[StoreReply, StoreRequest]


class ResponseStoreClient:
    """A pool of connections to the store, so that a long conversation delays no other request."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._idle: list[_Connection] = []

    async def call(self, request: StoreRequest) -> StoreReply:
        """Return the store's reply, or raise `ServiceUnavailable` if it gives none."""
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._slots:
                return await self._exchange(request)
        except (OSError, LinkError) as error:
            raise ServiceUnavailable(
                "The launcher, which keeps the stored responses, did not reply. Check that its "
                "process is not suspended, and try again."
            ) from error

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _exchange(self, request: StoreRequest) -> StoreReply:
        if self._idle:
            connection = self._idle.pop()
        else:
            streams = await asyncio.open_unix_connection(self._address)
            connection = MessageChannel(*streams, StoreReply)
        try:
            connection.send(request)
            reply = await connection.receive()
        except BaseException:
            await connection.close()  # a late reply would otherwise answer the next request
            raise
        self._idle.append(connection)
        return reply
