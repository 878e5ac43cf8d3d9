"""The handshake of a link between hosts: both ends prove that they know the secret without sending
it.

The worker sends a challenge, and the frontend gives its proof first. A stranger who connects to a
worker therefore learns nothing that would help to guess the secret.
"""

import asyncio
import hmac
import secrets
import socket
from typing import Any

from msgspec import Struct

from dyn_cli.core.errors import LinkError
from dyn_cli.ipc.channel import InvalidFrame, MessageChannel, encode_frame, receive_blocking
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
    challenge = _create_challenge()
    writer.write(encode_frame(challenge))
    try:
        proof = await _receive(reader, writer, HandshakeProof)
        writer.write(encode_frame(_check_client(secret, challenge, proof)))
    except InvalidFrame as error:
        writer.write(encode_frame(LinkRejected(str(error))))
        raise


async def authenticate_to_server(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str
) -> None:
    """Run the frontend's side of the handshake. Raise `LinkError` if either side fails."""
    challenge = await _receive(reader, writer, HandshakeChallenge)
    proof = _answer_challenge(secret, challenge)
    writer.write(encode_frame(proof))
    reply = await _receive(reader, writer, HandshakeProof | LinkRejected)
    _check_server(secret, challenge, proof, reply)


def authenticate_client_blocking(client: socket.socket, secret: str) -> None:
    """Do as `authenticate_client` does, on a blocking socket."""
    challenge = _create_challenge()
    client.sendall(encode_frame(challenge))
    try:
        proof = receive_blocking(client, HandshakeProof, _MAX_BYTES)
        client.sendall(encode_frame(_check_client(secret, challenge, proof)))
    except InvalidFrame as error:
        client.sendall(encode_frame(LinkRejected(str(error))))
        raise


def authenticate_to_server_blocking(server: socket.socket, secret: str) -> None:
    """Do as `authenticate_to_server` does, on a blocking socket."""
    challenge = receive_blocking(server, HandshakeChallenge, _MAX_BYTES)
    proof = _answer_challenge(secret, challenge)
    server.sendall(encode_frame(proof))
    reply = receive_blocking(server, HandshakeProof | LinkRejected, _MAX_BYTES)
    _check_server(secret, challenge, proof, reply)


def _create_challenge() -> HandshakeChallenge:
    return HandshakeChallenge(PROTOCOL_VERSION, secrets.token_bytes(_NONCE_BYTES))


def _answer_challenge(secret: str, challenge: HandshakeChallenge) -> HandshakeProof:
    _check_version(challenge.protocol_version)
    nonce = secrets.token_bytes(_NONCE_BYTES)
    signature = _sign(secret, b"frontend", challenge.nonce, nonce)
    return HandshakeProof(PROTOCOL_VERSION, nonce, signature)


def _check_client(
    secret: str, challenge: HandshakeChallenge, proof: HandshakeProof
) -> HandshakeProof:
    """Check the client's proof, and return the server's."""
    _check_version(proof.protocol_version)
    nonces = challenge.nonce, proof.nonce
    if not hmac.compare_digest(proof.signature, _sign(secret, b"frontend", *nonces)):
        raise InvalidFrame(_WRONG_SECRET)
    return HandshakeProof(PROTOCOL_VERSION, b"", _sign(secret, b"worker", *nonces))


def _check_server(
    secret: str,
    challenge: HandshakeChallenge,
    proof: HandshakeProof,
    reply: HandshakeProof | LinkRejected,
) -> None:
    if isinstance(reply, LinkRejected):
        raise reply.to_error()
    expected = _sign(secret, b"worker", challenge.nonce, proof.nonce)
    if not hmac.compare_digest(reply.signature, expected):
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
