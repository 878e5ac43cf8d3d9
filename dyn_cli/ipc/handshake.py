"""Both ends of a link between hosts prove that they know the secret, without sending it.

The worker challenges. The frontend proves first, so a stranger who connects learns nothing.
"""

import asyncio
import hmac
import secrets

from msgspec import Struct

from dyn_cli.core.errors import LinkError
from dyn_cli.ipc.channel import BadFrame, Channel, frame
from dyn_cli.ipc.link import PROTOCOL_VERSION, Refusal

TIMEOUT_S = 10
_MAX_BYTES = 4096
_NONCE_BYTES = 32
_WRONG_SECRET = "the secrets differ. Give both sides the same --dyn-link-secret"


class Challenge(Struct, frozen=True, tag=True):
    protocol_version: int
    nonce: bytes


class Proof(Struct, frozen=True, tag=True):
    protocol_version: int
    nonce: bytes
    signature: bytes


async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str) -> None:
    """The worker's side. A frontend that fails is told why, and this raises."""
    ours = secrets.token_bytes(_NONCE_BYTES)
    writer.write(frame(Challenge(PROTOCOL_VERSION, ours)))
    try:
        proof = await Channel[Proof, None](reader, writer, Proof, _MAX_BYTES).receive()
        _check_version(proof.protocol_version)
        if not hmac.compare_digest(proof.signature, _sign(secret, b"frontend", ours, proof.nonce)):
            raise BadFrame(_WRONG_SECRET)
    except BadFrame as error:
        writer.write(frame(Refusal(str(error))))
        raise
    writer.write(frame(Proof(PROTOCOL_VERSION, b"", _sign(secret, b"worker", ours, proof.nonce))))


async def enter(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str) -> None:
    """The frontend's side."""
    theirs = await Channel[Challenge, None](reader, writer, Challenge, _MAX_BYTES).receive()
    _check_version(theirs.protocol_version)
    ours = secrets.token_bytes(_NONCE_BYTES)
    signature = _sign(secret, b"frontend", theirs.nonce, ours)
    writer.write(frame(Proof(PROTOCOL_VERSION, ours, signature)))
    reply = await Channel[Proof | Refusal, None](
        reader, writer, Proof | Refusal, _MAX_BYTES
    ).receive()
    if isinstance(reply, Refusal):
        raise reply.error()
    if not hmac.compare_digest(reply.signature, _sign(secret, b"worker", theirs.nonce, ours)):
        raise LinkError(_WRONG_SECRET)


def _sign(secret: str, role: bytes, workers_nonce: bytes, frontends_nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), frame((role, workers_nonce, frontends_nonce)), "sha256")


def _check_version(theirs: int) -> None:
    if theirs != PROTOCOL_VERSION:
        versions = " and ".join(map(str, sorted((theirs, PROTOCOL_VERSION))))
        raise BadFrame(
            f"the two speak protocol versions {versions}. Run one release of dyn on both"
        )
