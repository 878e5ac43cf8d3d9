"""The handshake of a link between hosts: both ends prove that they know the secret without sending
it.

The worker sends a challenge, and the frontend gives its proof first. A stranger who connects to a
worker therefore learns nothing that would help to guess the secret.
"""

import asyncio
import hmac
import secrets
from typing import Any

from msgspec import Struct

from dyn_cli.core.errors import LinkError
from dyn_cli.ipc.channel import InvalidFrame, MessageChannel, encode_frame
from dyn_cli.ipc.link import PROTOCOL_VERSION, LinkRejected

TIMEOUT_S = 10
_MAX_BYTES = 4096
_NONCE_BYTES = 32
_WRONG_SECRET = "the secrets differ. Give both sides the same --dyn-link-secret"


class HandshakeChallenge(Struct, frozen=True, tag="Challenge"):
    """The worker's first message, with the nonce that the frontend must sign."""

    protocol_version: int
    nonce: bytes


class HandshakeProof(Struct, frozen=True, tag="Proof"):
    """A signature over both nonces. The frontend's proof also carries the frontend's nonce."""

    protocol_version: int
    nonce: bytes
    signature: bytes


async def authenticate_client(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str
) -> None:
    """Run the worker's side of the handshake. If the frontend fails, tell it why and raise."""
    ours = secrets.token_bytes(_NONCE_BYTES)
    writer.write(encode_frame(HandshakeChallenge(PROTOCOL_VERSION, ours)))
    try:
        proof = await _receive(reader, writer, HandshakeProof)
        _check_version(proof.protocol_version)
        if not hmac.compare_digest(proof.signature, _sign(secret, b"frontend", ours, proof.nonce)):
            raise InvalidFrame(_WRONG_SECRET)
    except InvalidFrame as error:
        writer.write(encode_frame(LinkRejected(str(error))))
        raise
    signature = _sign(secret, b"worker", ours, proof.nonce)
    writer.write(encode_frame(HandshakeProof(PROTOCOL_VERSION, b"", signature)))


async def authenticate_to_server(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str
) -> None:
    """Run the frontend's side of the handshake. Raise `LinkError` if either side fails."""
    theirs = await _receive(reader, writer, HandshakeChallenge)
    _check_version(theirs.protocol_version)
    ours = secrets.token_bytes(_NONCE_BYTES)
    signature = _sign(secret, b"frontend", theirs.nonce, ours)
    writer.write(encode_frame(HandshakeProof(PROTOCOL_VERSION, ours, signature)))
    reply = await _receive(reader, writer, HandshakeProof | LinkRejected)
    if isinstance(reply, LinkRejected):
        raise reply.to_error()
    if not hmac.compare_digest(reply.signature, _sign(secret, b"worker", theirs.nonce, ours)):
        raise LinkError(_WRONG_SECRET)


async def _receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, kind: Any) -> Any:
    """Return the next message, with a size limit that suits a peer that is not yet trusted."""
    return await MessageChannel[Any, None](reader, writer, kind, _MAX_BYTES).receive()


def _sign(secret: str, role: bytes, worker_nonce: bytes, frontend_nonce: bytes) -> bytes:
    return hmac.digest(
        secret.encode(), encode_frame((role, worker_nonce, frontend_nonce)), "sha256"
    )


def _check_version(theirs: int) -> None:
    if theirs != PROTOCOL_VERSION:
        versions = " and ".join(map(str, sorted((theirs, PROTOCOL_VERSION))))
        raise InvalidFrame(
            f"the worker and the frontend use protocol versions {versions}. Run the same release "
            "of dyn on both"
        )
