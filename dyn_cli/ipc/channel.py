"""Typed messages on a stream socket: a four-byte big-endian length, then msgpack."""

import asyncio
import socket
import struct
from typing import Any, Generic, TypeVar

import msgspec

from dyn_cli.core.errors import LinkError

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")

HEADER = struct.Struct(">I")
MAX_FRAME_BYTES = 256 * 2**20

_encode = msgspec.msgpack.Encoder().encode


class InvalidFrame(LinkError):
    """The peer is still there, and can be told."""


def encode_frame(message: object) -> bytes:
    payload = _encode(message)
    return HEADER.pack(len(payload)) + payload


def receive_blocking(peer: socket.socket, kind: Any) -> Any:
    """Blocks for the next message, so it is for use outside an event loop."""
    (size,) = HEADER.unpack(_read(peer, HEADER.size))
    return msgspec.msgpack.decode(_read(peer, size), type=kind)


def _read(peer: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := peer.recv(size - len(data))):
            raise LinkError("the connection closed")
        data += more
    return bytes(data)


class MessageChannel(Generic[Incoming, Outgoing]):
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        incoming: Any,
        max_bytes: int = MAX_FRAME_BYTES,
    ) -> None:
        self._max_bytes = max_bytes
        self._reader = reader
        self._writer = writer
        self._unsent: list[bytes] = []
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    def send(self, message: Outgoing) -> None:
        """Never blocks and never fails: a lost peer shows in `receive`."""
        # One write for each turn of the loop: each wakes the peer, which may take this core.
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(encode_frame(message))

    async def receive(self) -> Incoming:
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if size > self._max_bytes:
                raise InvalidFrame(
                    f"a frame of {size} bytes is over the limit of {self._max_bytes}"
                )
            return self._decoder.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError) as error:
            raise LinkError("the connection closed") from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidFrame(f"a frame could not be read: {error}") from error

    async def close(self) -> None:
        """Delivers what was sent, if the peer takes it promptly."""
        self._flush()
        self._writer.close()
        try:
            await asyncio.wait_for(self._writer.wait_closed(), 1)
        except OSError:
            self._writer.transport.abort()

    def _flush(self) -> None:
        frames, self._unsent = self._unsent, []
        if frames and not self._writer.is_closing():
            self._writer.write(b"".join(frames))
