"""uvicorn's connection, with the deadlines and bounds that it lacks."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Literal

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import ClientTimeout, DynError, HeadersTooLarge
from dyn_cli.core.sizes import format_size
from dyn_cli.frontend.http.errors import openai_error


class Connection(HttpToolsProtocol):
    """It sets no timer. The server calls `check_deadlines` a few times a second."""

    on_loss: Callable[[], None] | None = None
    """Set by the request that is being answered, which so needs no task to watch for that."""
    _expecting: Literal["headers", "body"] | None

    def __init__(self, limits: RequestLimits, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self.limits = limits

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=self.limits.max_stream_buffer)
        self._header_bytes = self._trailer_bytes = 0
        self._unread_bytes, self._last_read_at = 0, time.monotonic()
        self._expect("headers")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.on_loss:
            self.on_loss()

    def data_received(self, data: bytes) -> None:
        if self._expecting is None:
            self._expect("headers")
        # In two parts, so that the body that follows is not counted.
        room = self.limits.max_header_size - self._header_bytes
        if self._expecting == "headers":
            self._header_bytes += min(len(data), room)
            super().data_received(data[:room])
            data = data[room:]
        if data and self._header_bytes == self.limits.max_header_size:
            self._refuse_as_too_large("headers")
        elif data and not self.transport.is_closing():
            self._trailer_bytes += len(data)  # unless they turn out to hold some of the body
            super().data_received(data)
            if self._trailer_bytes > self.limits.max_header_size:
                self._refuse_as_too_large("trailers")

    def on_body(self, body: bytes) -> None:
        self._trailer_bytes = 0
        super().on_body(body)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = {"dyn.connection": {"self": self}}
        if self._expecting is None:
            self._expect("headers")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._expect("body")
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._expecting, self._trailer_bytes = None, 0
        super().on_message_complete()

    def check_deadlines(self, now: float) -> None:
        limits, unread = self.limits, self.transport.get_write_buffer_size()
        if not unread or unread < self._unread_bytes:
            self._last_read_at = now
        self._unread_bytes = unread
        if now - self._last_read_at > limits.body_timeout_s:
            self.transport.abort()  # `close` would wait for the client to read the rest
        elif self.pipeline or (self._expecting == "headers" and self._is_answering):
            self._since = now  # it is the server that does not read
        elif self._expecting == "headers" and now - self._since > limits.header_timeout_s:
            self._refuse(_late("headers", limits.header_timeout_s, "--dyn-header-timeout"))
        elif self._expecting == "body" and now - self._since > limits.body_timeout_s:
            self._refuse(_late("body", limits.body_timeout_s, "--dyn-body-timeout"))

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _expect(self, part: Literal["headers", "body"]) -> None:
        self._expecting = part
        self._since = time.monotonic()

    def _refuse_as_too_large(self, part: str) -> None:
        limit = format_size(self.limits.max_header_size)
        self._refuse(HeadersTooLarge(f"The {part} are over {limit} (--dyn-max-header-size)."))

    def _refuse(self, error: DynError) -> None:
        # A client would take an answer on an unused connection for that to its first request.
        is_unused = self.scope is None
        is_answered = self.cycle and self.cycle.response_started and self._expecting == "body"
        if not (is_unused or is_answered or self.transport.is_closing()):
            self.transport.write(_response(error))
        self.transport.close()


def _late(part: str, timeout_s: float, flag: str) -> ClientTimeout:
    return ClientTimeout(f"The {part} did not arrive within {timeout_s:g} s ({flag}).")


def _response(error: DynError) -> bytes:
    status, content = openai_error(error)
    body = msgspec.json.encode(content)
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
        f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
    ).encode() + body
