"""The HTTP client of `dyn bench`, against a socket that sends a canned response."""

import asyncio
import ssl
from contextlib import closing

import pytest
import trustme

from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.manage.address import ServerAddress

EVENT = b'data: {"choices": [{"text": "hi", "finish_reason": "stop"}]}\n\n'
OK = b"HTTP/1.1 200 OK\r\n\r\n"


def respond_with(response):
    async def handle(reader, writer):
        with closing(writer):
            await reader.readuntil(b"{}")
            writer.write(response)

    return handle


async def post(server, url):
    async with server:
        with closing(StreamingClient(ServerAddress.parse(url), timeout_s=60)) as client:
            response = await client.post("/v1/completions", b"{}")
    await asyncio.sleep(0)  # lets the event loop close the sockets
    return response


async def test_a_stream_is_read_over_a_unix_socket(tmp_path):
    server = await asyncio.start_unix_server(respond_with(OK + EVENT), tmp_path / "s")
    response = await post(server, f"unix://{tmp_path}/s")
    assert (response.text, response.error) == ("hi", None)


async def test_a_stream_is_read_over_tls(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    server = await asyncio.start_server(respond_with(OK + EVENT), "127.0.0.1", 0, ssl=tls)
    response = await post(server, f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    assert (response.text, response.error) == ("hi", None)


@pytest.mark.parametrize(
    ("canned", "error"),
    [
        (OK, "the stream ended without a finish_reason"),
        (OK + b"data: [1]\n\n", "a streamed event is not in OpenAI's format"),
        (OK + b'data: {"error": {"message": "no"}}\n\n', "error event: no"),
        (b"HTTP/1.1 401 Unauthorized\r\n\r\nno.", "HTTP 401: no. Pass --api-key."),
        (b"nonsense", "the server's response is not valid HTTP/1.1"),
    ],
)
async def test_a_bad_response_is_reported_as_its_error(tmp_path, canned, error):
    server = await asyncio.start_unix_server(respond_with(canned), tmp_path / "s")
    assert (await post(server, f"unix://{tmp_path}/s")).error == error
