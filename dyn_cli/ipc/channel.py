"""Typed messages on a stream socket. Each frame is a four-byte big-endian length, then msgpack."""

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

_DECODING_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_encode = msgspec.msgpack.Encoder().encode


class InvalidFrame(LinkError):
    """The peer sent a frame that cannot be accepted. The connection is still open for a reply."""


def encode_frame(message: object) -> bytes:
    payload = _encode(message)
    return HEADER.pack(len(payload)) + payload


def receive_blocking(peer: socket.socket, kind: Any, max_bytes: int = 2**32) -> Any:
    """Block until the next message arrives, and return it. Do not call this on an event loop."""
    (size,) = HEADER.unpack(_read_exactly(peer, HEADER.size))
    if size > max_bytes:
        raise _build_size_error(size, max_bytes)
    try:
        return msgspec.msgpack.decode(_read_exactly(peer, size), type=kind)
    except _DECODING_ERRORS as error:
        raise InvalidFrame(f"a frame could not be read: {error}") from error


def _build_size_error(size: int, max_bytes: int) -> InvalidFrame:
    return InvalidFrame(f"a frame of {size} bytes is over the limit of {max_bytes}")


def _read_exactly(peer: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        more = peer.recv(size - len(data))
        if not more:
            raise LinkError("the connection closed")
        data += more
    return bytes(data)


class MessageChannel(Generic[Incoming, Outgoing]):
    """A connection that sends and receives typed messages on an asyncio stream."""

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
        """Queue a message without blocking. If the peer is gone, only `receive` raises."""
        # Write once per iteration of the event loop, because every write wakes the peer, which may
        # then take over this CPU core.
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(encode_frame(message))

    async def receive(self) -> Incoming:
        """Return the next message. Raise `LinkError` if the connection closes or the frame is
        invalid.
        """
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if size > self._max_bytes:
                raise _build_size_error(size, self._max_bytes)
            return self._decoder.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError) as error:
            raise LinkError("the connection closed") from error
        except _DECODING_ERRORS as error:
            raise InvalidFrame(f"a frame could not be read: {error}") from error

    async def close(self, timeout_s: float = 1) -> None:
        """Close the connection, after giving the peer `timeout_s` to take the queued messages."""
        self._flush()
        self._writer.close()
        try:
            await asyncio.wait_for(self._writer.wait_closed(), timeout_s)
        except OSError:
            self._writer.transport.abort()

    def _flush(self) -> None:
        frames, self._unsent = self._unsent, []
        if frames and not self._writer.is_closing():
            self._writer.write(b"".join(frames))
