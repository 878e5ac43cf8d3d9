"""Streams answers over kept-alive connections. httpx would cost more than the server under test."""

import asyncio
import ssl
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import httptools

from dyn_cli.commands.bench.answer import Answer
from dyn_cli.commands.manage.address import ServerAddress, refusal


class StreamingClient:
    def __init__(self, address: ServerAddress, timeout_s: float) -> None:
        url = urlsplit(address.base_url)
        self._socket_path = address.socket_path
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._peer = url.hostname or "", url.port or (443 if self._tls else 80)
        self._prefix = url.path
        headers = {"host": url.netloc, "content-type": "application/json", **address.headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._timeout_s = timeout_s
        self._idle: list[_Connection] = []

    async def ask(self, path: str, body: bytes) -> Answer:
        """A failure is in the answer."""
        head = f"POST {self._prefix}{path} HTTP/1.1\r\n{self._headers}content-length: {len(body)}"
        answer, connection = Answer(time.perf_counter()), None
        try:
            async with asyncio.timeout(self._timeout_s):
                connection = await self._connection()
                await connection.exchange(b"%b\r\n\r\n%b" % (head.encode(), body), answer)
            self._idle.append(connection)
            connection = None
        except TimeoutError:
            answer.error = f"no complete answer within {self._timeout_s:g} s"
        except OSError as error:
            answer.error = f"{type(error).__name__}: {error.strerror or error}"
        finally:
            if connection:
                connection.transport.abort()
        answer.end()
        return answer

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    async def _connection(self) -> "_Connection":
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        if self._socket_path:
            return (await loop.create_unix_connection(_Connection, self._socket_path))[1]
        return (await loop.create_connection(_Connection, *self._peer, ssl=self._tls))[1]


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    _answer: Answer
    _take: Callable[[bytes], None]

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None

    def exchange(self, request: bytes, answer: Answer) -> asyncio.Future[None]:
        self._answer, self._status, self._refusal = answer, 0, bytearray()
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._done

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        # Some servers end a stream by closing, and the answer knows whether it is whole.
        self._finish()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if self._done:
                self._answer.error = "the server does not speak HTTP/1.1"
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        self._take = self._answer.feed if self._status == 200 else self._refusal.extend

    def on_body(self, data: bytes) -> None:
        self._take(data)

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._finish()

    def _finish(self) -> None:
        if self._done and not self._done.done():
            if self._status not in (0, 200):
                self._answer.error = refusal(self._status, bytes(self._refusal))
            self._done.set_result(None)
