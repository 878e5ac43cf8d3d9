"""Both ends of a link between hosts prove that they know the secret, without sending it.

The worker challenges. The frontend proves first, so a stranger who connects learns nothing.
"""

import asyncio
import hmac
import secrets

from msgspec import Struct

from dyn_cli.core.errors import LinkError
from dyn_cli.ipc.channel import InvalidFrame, MessageChannel, encode_frame
from dyn_cli.ipc.link import PROTOCOL_VERSION, LinkRejected

TIMEOUT_S = 10
_MAX_BYTES = 4096
_NONCE_BYTES = 32
_WRONG_SECRET = "the secrets differ. Give both sides the same --dyn-link-secret"


class HandshakeChallenge(Struct, frozen=True, tag="Challenge"):
    protocol_version: int
    nonce: bytes


class HandshakeProof(Struct, frozen=True, tag="Proof"):
    protocol_version: int
    nonce: bytes
    signature: bytes


async def authenticate_client(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str
) -> None:
    """The worker's side. A frontend that fails is told why, and this raises."""
    ours = secrets.token_bytes(_NONCE_BYTES)
    writer.write(encode_frame(HandshakeChallenge(PROTOCOL_VERSION, ours)))
    try:
        proof = await MessageChannel[HandshakeProof, None](
            reader, writer, HandshakeProof, _MAX_BYTES
        ).receive()
        _check_version(proof.protocol_version)
        if not hmac.compare_digest(proof.signature, _sign(secret, b"frontend", ours, proof.nonce)):
            raise InvalidFrame(_WRONG_SECRET)
    except InvalidFrame as error:
        writer.write(encode_frame(LinkRejected(str(error))))
        raise
    writer.write(
        encode_frame(
            HandshakeProof(PROTOCOL_VERSION, b"", _sign(secret, b"worker", ours, proof.nonce))
        )
    )


async def authenticate_to_server(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str
) -> None:
    """The frontend's side."""
    theirs = await MessageChannel[HandshakeChallenge, None](
        reader, writer, HandshakeChallenge, _MAX_BYTES
    ).receive()
    _check_version(theirs.protocol_version)
    ours = secrets.token_bytes(_NONCE_BYTES)
    signature = _sign(secret, b"frontend", theirs.nonce, ours)
    writer.write(encode_frame(HandshakeProof(PROTOCOL_VERSION, ours, signature)))
    reply = await MessageChannel[HandshakeProof | LinkRejected, None](
        reader, writer, HandshakeProof | LinkRejected, _MAX_BYTES
    ).receive()
    if isinstance(reply, LinkRejected):
        raise reply.error()
    if not hmac.compare_digest(reply.signature, _sign(secret, b"worker", theirs.nonce, ours)):
        raise LinkError(_WRONG_SECRET)


def _sign(secret: str, role: bytes, workers_nonce: bytes, frontends_nonce: bytes) -> bytes:
    return hmac.digest(
        secret.encode(), encode_frame((role, workers_nonce, frontends_nonce)), "sha256"
    )


def _check_version(theirs: int) -> None:
    if theirs != PROTOCOL_VERSION:
        versions = " and ".join(map(str, sorted((theirs, PROTOCOL_VERSION))))
        raise InvalidFrame(
            f"the two speak protocol versions {versions}. Run one release of dyn on both"
        )
