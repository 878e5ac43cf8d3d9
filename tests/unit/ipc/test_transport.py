"""Links between hosts, on loopback."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
import trustme

from dyn_cli.core.errors import ConfigError, LinkError
from dyn_cli.ipc.channel import MessageChannel, encode_frame
from dyn_cli.ipc.handshake import HandshakeChallenge, HandshakeProof
from dyn_cli.ipc.link import PROTOCOL_VERSION, LinkRejected
from dyn_cli.ipc.transport import LinkSettings, bind, connect, listen

SECRET = "sixteen or more characters"


@asynccontextmanager
async def worker(**settings):
    def greet(_, writer):
        writer.write(b"hello")
        writer.close()

    server, address = await listen(greet, LinkSettings(secret=SECRET, **settings))
    async with server:
        yield address


async def greeting(address, secret=SECRET, **settings):
    reader, writer = await connect(address, LinkSettings(secret=secret, **settings))
    try:
        return await reader.read()
    finally:
        writer.transport.abort()


async def test_only_the_same_secret_gets_in_and_it_is_never_sent(monkeypatch):
    sent, write = [], asyncio.StreamWriter.write
    monkeypatch.setattr(
        asyncio.StreamWriter, "write", lambda w, data: sent.append(data) or write(w, data)
    )
    async with worker() as address:
        assert await greeting(address) == b"hello"
        with pytest.raises(LinkError, match="the secrets differ"):
            await greeting(address, "another")
    assert SECRET.encode() not in b"".join(sent)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (encode_frame(HandshakeProof(PROTOCOL_VERSION + 1, b"", b"")), "protocol versions"),
        (b"\x00\x10\x00\x00", "over the limit of 4096"),
        (b"GET / HTTP/1.1\r\n", "over the limit"),
    ],
)
async def test_a_stranger_is_told_why(reply, reason):
    async with worker() as address:
        url = urlsplit(address)
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        link = MessageChannel(reader, writer, HandshakeChallenge | LinkRejected)
        await link.receive()
        writer.write(reply)
        assert reason in (await link.receive()).reason
        await link.close()


async def test_a_worker_must_prove_itself_too():
    def bluff(_, writer):
        writer.write(
            encode_frame(HandshakeChallenge(PROTOCOL_VERSION, b"n"))
            + encode_frame(HandshakeProof(PROTOCOL_VERSION, b"", b""))
        )
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(bluff, "127.0.0.1", 0) as server:
        with pytest.raises(LinkError, match="the secrets differ"):
            await greeting(f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        writers[0].close()


async def test_tls_trusts_only_the_given_authority(tmp_path):
    ours, other = trustme.CA(), trustme.CA()
    ours.issue_cert("worker").private_key_and_cert_chain_pem.write_to_path(tmp_path / "worker")
    ours.cert_pem.write_to_path(tmp_path / "ours")
    other.cert_pem.write_to_path(tmp_path / "other")
    async with worker(certfile=str(tmp_path / "worker")) as address:
        assert await greeting(address, cafile=str(tmp_path / "ours")) == b"hello"
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            await greeting(address, cafile=str(tmp_path / "other"))
        with pytest.raises(LinkError, match="only one side uses TLS"):
            await greeting(address)


def test_beyond_loopback_a_secret_is_needed():
    with pytest.raises(ConfigError, match="links need a secret"):
        bind(LinkSettings(host="0.0.0.0"))
