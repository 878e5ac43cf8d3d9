"""uvicorn's HTTP connection, extended with the timeouts and size limits that it lacks."""

import asyncio
import select
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Literal

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import ClientTimeout, DynError, HeadersTooLarge
from dyn_cli.core.sizes import format_size
from dyn_cli.frontend.http.connection_limits import ConnectionLimiter
from dyn_cli.frontend.http.errors import render_openai_error
from dyn_cli.frontend.http.history_cache import HistoryCache


class HttpConnection(HttpToolsProtocol):
    """A client's connection, which rejects requests that are too slow or have oversized headers.

    A timer per request would cost CPU, so the server calls `check_deadlines` twice a second.
    """

    on_disconnect: Callable[[], None] | None = None
    """The current request's callback, which saves it a task that watches for a disconnect."""
    is_next_request_last = False
    """Whether to close after the next response, so that the client reconnects to any frontend."""
    _expecting: Literal["headers", "body"] | None
    """The part of a request that is being read, or None between requests."""

    def __init__(
        self,
        limits: RequestLimits,
        limiter: ConnectionLimiter,
        histories: HistoryCache,
        **uvicorn_args: Any,
    ) -> None:
        super().__init__(**uvicorn_args)
        self.limits = limits
        self.limiter = limiter
        self.histories = histories

    @property
    def unread_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def abort(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=self.limits.max_stream_buffer)
        self._header_bytes = self._trailer_bytes = 0
        self._unread_bytes, self._last_read_at = 0, time.monotonic()
        self._expect("headers")
        if not self.limiter.admit(self):
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.limiter.remove(self)
        super().connection_lost(exc)
        if self.on_disconnect:
            self.on_disconnect()

    def data_received(self, data: bytes) -> None:
        if self._expecting is None:
            self._expect("headers")
        # Parse only up to the header limit first, so that a body in the same packet is not counted.
        room = self.limits.max_header_size - self._header_bytes
        if self._expecting == "headers":
            self._header_bytes += min(len(data), room)
            super().data_received(data[:room])
            data = data[room:]
        if data and self._header_bytes == self.limits.max_header_size:
            self._reject_oversized("headers")
        elif data and not self.transport.is_closing():
            self._trailer_bytes += len(data)  # `on_body` resets this if the data is body
            super().data_received(data)
            if self._trailer_bytes > self.limits.max_header_size:
                self._reject_oversized("trailers")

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
        self.limiter.mark_busy(self)
        super().on_headers_complete()
        if self.is_next_request_last and self.cycle:
            self.cycle.keep_alive = False  # uvicorn then sends `connection: close`

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self.limiter.mark_idle(self)
        super().on_response_complete()

    def on_message_complete(self) -> None:
        self._expecting, self._trailer_bytes = None, 0
        super().on_message_complete()
        if not self.pipeline:
            # uvicorn pauses during a large body, and a paused connection never sees its client go.
            self.flow.resume_reading()

    def check_deadlines(self, now: float) -> None:
        """Close the connection if the client has stalled while sending or reading."""
        limits, unread = self.limits, self.unread_bytes
        if not unread or unread < self._unread_bytes:
            self._last_read_at = now
        self._unread_bytes = unread
        if now - self._last_read_at > limits.body_timeout_s or self._has_left_unseen():
            self.transport.abort()  # `close` would wait for the client to read the rest
        elif self.pipeline or (self._expecting == "headers" and self._is_responding):
            self._expecting_since = now  # the server has paused reading, so the client is not late
        elif self._expecting == "headers" and now - self._expecting_since > limits.header_timeout_s:
            self._reject_late("headers", limits.header_timeout_s, "--dyn-header-timeout")
        elif self._expecting == "body" and now - self._expecting_since > limits.body_timeout_s:
            self._reject_late("body", limits.body_timeout_s, "--dyn-body-timeout")

    @property
    def _is_responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _has_left_unseen(self) -> bool:
        """Return whether the client has hung up behind a pipelined request, which is not read."""
        if not (self.pipeline and hasattr(select, "POLLRDHUP")) or self.transport.is_closing():
            return False
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
        return bool(poller.poll(0))

    def _expect(self, part: Literal["headers", "body"]) -> None:
        self._expecting = part
        self._expecting_since = time.monotonic()

    def _reject_oversized(self, part: str) -> None:
        limit = format_size(self.limits.max_header_size)
        self._reject(HeadersTooLarge(f"The {part} are over {limit} (--dyn-max-header-size)."))

    def _reject_late(self, part: str, timeout_s: float, flag: str) -> None:
        message = f"The request's {part} did not arrive within {timeout_s:g} s ({flag})."
        self._reject(ClientTimeout(message))

    def _reject(self, error: DynError) -> None:
        # On an unused connection, a client would take the error for its first request's response.
        is_unused = self.scope is None
        has_response = self.cycle and self.cycle.response_started and self._expecting == "body"
        if not (is_unused or has_response or self.transport.is_closing()):
            self.transport.write(_encode_error_response(error))
        self.transport.close()


def _encode_error_response(error: DynError) -> bytes:
    status, content = render_openai_error(error)
    body = msgspec.json.encode(content)
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
        f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
    ).encode() + body
