"""A minimal HTTP/1.1 client that streams responses over keep-alive connections.

A load generator must use much less CPU than the server that it measures, and general-purpose
clients do not: aiohttp needs about as much per streamed token as dyn's frontend, and httpx more.
This client hands each chunk from the httptools parser straight to its `TimedResponse`, so no task
wakes up per token.
"""

import asyncio
import ssl
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import httptools

from dyn_cli.commands.bench.response import TimedResponse
from dyn_cli.commands.manage.address import ServerAddress, format_http_error


class StreamingClient:
    """Sends concurrent requests to one server, and opens as many connections as that takes."""

    def __init__(self, address: ServerAddress, timeout_s: float) -> None:
        url = urlsplit(address.base_url)
        self._socket_path = address.socket_path
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._host = url.hostname or ""
        self._port = url.port or (443 if self._tls else 80)
        self._path_prefix = url.path
        headers = {"host": url.netloc, **address.headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._timeout_s = timeout_s
        self._idle: list[_KeepAliveConnection] = []

    async def post(
        self,
        path: str,
        body: bytes,
        content_type: str = "application/json",
        response_class: type[TimedResponse] = TimedResponse,
    ) -> TimedResponse:
        """Send a body and read the whole response. A failure is reported in `error`."""
        head = (
            f"POST {self._path_prefix}{path} HTTP/1.1\r\n"
            f"{self._headers}content-type: {content_type}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        response = response_class(sent_at=time.perf_counter())
        connection = None
        try:
            async with asyncio.timeout(self._timeout_s):
                connection = await self._acquire_connection()
                await connection.send(head.encode() + body, response)
            self._idle.append(connection)
            connection = None
        except TimeoutError:
            response.error = f"no complete response within {self._timeout_s:g} s"
        except OSError as error:
            response.error = f"{type(error).__name__}: {error.strerror or error}"
        finally:
            if connection:  # it is in the middle of a response, so it cannot be reused
                connection.transport.abort()
        response.finish()
        return response

    def close(self) -> None:
        """Close the idle connections. The next request opens a new one."""
        while self._idle:
            self._idle.pop().transport.abort()

    async def _acquire_connection(self) -> "_KeepAliveConnection":
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        if self._socket_path:
            _, connection = await loop.create_unix_connection(
                _KeepAliveConnection, self._socket_path
            )
        else:
            _, connection = await loop.create_connection(
                _KeepAliveConnection, self._host, self._port, ssl=self._tls
            )
        return connection


class _KeepAliveConnection(asyncio.Protocol):
    """A connection that carries one request at a time. httptools calls the `on_*` methods."""

    transport: asyncio.Transport
    _response: TimedResponse
    _consume_body: Callable[[bytes], None]

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None

    def send(self, request: bytes, response: TimedResponse) -> asyncio.Future[None]:
        """Send a request, and return a future that is done when `response` has been filled in."""
        self._response = response
        self._status: int | None = None
        self._error_body = bytearray()
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._done

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        # Some servers end a stream by closing the connection, so this is not an error in itself.
        # The response fails if it has no finish reason.
        self._finish()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if self._done:
                self._response.error = "the server's response is not valid HTTP/1.1"
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        self._consume_body = self._response.feed if self._status == 200 else self._error_body.extend

    def on_body(self, data: bytes) -> None:
        self._consume_body(data)

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._finish()

    def _finish(self) -> None:
        if self._done and not self._done.done():
            if self._status is not None and self._status != 200:
                self._response.error = format_http_error(self._status, bytes(self._error_body))
            self._done.set_result(None)
