"""One HTTP request and its response, on plain ASGI. A stream's chunks go straight to the socket."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple
from urllib.parse import parse_qsl

import msgspec
from starlette.types import Message, Receive, Scope, Send

from dyn_cli.core.errors import ClientTimeout, DynError, RequestTooLarge, ServerOverloaded
from dyn_cli.core.sizes import format_size
from dyn_cli.frontend.http.connection import HttpConnection
from dyn_cli.frontend.http.errors import ErrorRenderer
from dyn_cli.frontend.http.form import Form, decode_form
from dyn_cli.frontend.memory_budget import MemoryReservation
from dyn_cli.frontend.request_record import RequestRecord
from dyn_cli.frontend.threads import let_streams_run, run_by_size
from dyn_cli.frontend.validation import Json

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

_MAX_INLINE_BODY_BYTES = 2**16
# Parsing takes time for each value and hardly any for text. An agent's turn is parsed in under a
# millisecond, and a visit to a thread would add half as much again.
_MAX_PLAIN_BODY_BYTES = 2**19
_MAX_PLAIN_BODY_VALUES = 2**12
_SAFE_REQUEST_ID = re.compile(r"[\w.:/=-]{1,128}", re.ASCII)  # the id goes into headers and logs


class ClientDisconnected(Exception):
    """The client closed its connection before the response was complete."""


class HttpContext:
    """Reads one request and writes its response, either whole or as a stream."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, render_error: ErrorRenderer
    ) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self._connection: HttpConnection = scope["extensions"]["dyn.connection"]["self"]
        self._limits = self._connection.limits
        self.arrived_at = time.monotonic()
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self._request_headers: dict[bytes, bytes] = dict(scope["headers"])
        offered = self.get_header(b"x-request-id")
        self.request_id = offered if _SAFE_REQUEST_ID.fullmatch(offered) else secrets.token_hex(16)
        self.response_headers = {"x-request-id": self.request_id}
        self.api_key_index = 0
        """Which of the server's API keys the client sent. An open server has only one tenant."""
        self.is_authenticated = True
        """False for a request to a public route that lacks the server's API key."""
        self.is_disconnected = False
        self.memory = MemoryReservation(self._connection.limiter.memory)
        self.record = RequestRecord()
        self.body_bytes = 0
        self.status: int | None = None
        """The response's status, or None until its headers have been sent."""
        self.num_writes = 0
        self.render_error = render_error
        self._is_finished = self._has_many_values = False
        self._on_disconnect: Callable[[], None] | None = None
        self._render_stream_error: Callable[[DynError], bytes] = lambda _: b""

    def get_header(self, lowercase_name: bytes) -> str:
        """Return a request header's value, or an empty string if the header is missing."""
        return self._request_headers.get(lowercase_name, b"").decode("latin-1")

    def check_connection_limit(self) -> None:
        """Raise `ServerOverloaded` if this request is one too many."""
        try:
            self._connection.limiter.check_room()
        except ServerOverloaded:
            self._connection.limiter.mark_idle(self._connection)  # at once, for the next request
            raise

    def read_query(self) -> Json:
        return dict(parse_qsl(self.scope["query_string"].decode("latin-1")))

    async def read_json(self) -> Json:
        """Return the body as a JSON object without its null fields, whatever its content type."""
        body = await self._read_body()
        decoded = await self.run_blocking(
            self._connection.histories.decode, body, self.api_key_index
        )
        self._has_many_values = decoded.num_values > _MAX_PLAIN_BODY_VALUES
        return decoded.fields

    async def has_body(self) -> bool:
        """Return whether the request has a body other than an empty JSON object."""
        return bytes(await self._read_body()).strip() not in (b"", b"{}")

    async def read_form(self) -> Form:
        body, content_type = bytes(await self._read_body()), self.get_header(b"content-type")
        return await run_by_size(self.body_bytes, decode_form, body, content_type)

    def add_to_body_size(self, num_bytes: int) -> None:
        """Count stored input that the body refers to, as if the client had sent it."""
        self.memory.grow(num_bytes)
        self.body_bytes += num_bytes

    async def run_blocking(self, function: Callable[[*Args], Result], *args: *Args) -> Result:
        """Call a function whose cost grows with the body's size.

        The call runs on a thread if the body is large enough to stall other clients' streams.
        """
        if self.body_bytes <= _MAX_INLINE_BODY_BYTES:
            return function(*args)
        if self.body_bytes <= _MAX_PLAIN_BODY_BYTES and not self._has_many_values:
            await let_streams_run()
            return function(*args)
        return await run_by_size(self.body_bytes, function, *args)

    def cancel_on_disconnect(self, task: asyncio.Task[Any]) -> None:
        """Cancel `task` if the client disconnects before `close`, whatever the task is doing."""

        def cancel() -> None:
            self.is_disconnected = True
            task.cancel()

        if self._connection.transport.is_closing():
            raise ClientDisconnected
        self._connection.on_disconnect = self._on_disconnect = cancel

    def close(self) -> None:
        """Release the request's memory, and stop watching for a disconnect."""
        self.memory.release()
        # The connection's next request may already have installed its own callback.
        if self._connection.on_disconnect is self._on_disconnect:
            self._connection.on_disconnect = None
        self._on_disconnect = None

    async def respond(self, content: object, status: int = 200) -> None:
        await self.respond_bytes(msgspec.json.encode(content), "application/json", status)

    async def respond_bytes(self, body: bytes, content_type: str, status: int = 200) -> None:
        self.response_headers["content-length"] = str(len(body))
        await self._send(self._start_response(status, content_type))
        await self.finish(body)

    def begin_stream(self, content_type: str, render_error: Callable[[DynError], bytes]) -> None:
        """Send a stream's headers. `render_error` gives its last bytes, should it fail later."""
        if self._connection.flow.write_paused:
            raise self._build_slow_client_error()
        self._render_stream_error = render_error
        self.response_headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}
        self._send_nowait(self._start_response(200, content_type))

    def write_nowait(self, chunk: bytes) -> None:
        """Write part of a stream. Raises `ClientTimeout` if the client has fallen behind."""
        connection = self._connection
        if connection.flow.write_paused:
            raise self._build_slow_client_error()
        self.num_writes += 1
        # uvicorn's `send` would write the same bytes, for a tenth of a token's CPU time more.
        if chunk and not connection.transport.is_closing():
            connection.transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    async def finish(self, last_chunk: bytes) -> None:
        self._is_finished = True
        await self._send({"type": "http.response.body", "body": last_chunk})

    async def fail(self, error: DynError) -> int:
        """Report an error to the client. Returns its status, even if a stream already sent 200."""
        status, body = self.render_error(error)
        self.record.error, self.record.param = type(error).__name__, getattr(error, "param", None)
        if self.status is None:
            if status in (429, 503):
                self.response_headers["retry-after"] = "1"
            await self.respond(body, status)
        elif not self._is_finished:
            await self.finish(self._render_stream_error(error))
        return status

    def _build_slow_client_error(self) -> ClientTimeout:
        limit = format_size(self._limits.max_stream_buffer)
        return ClientTimeout(
            f"The client reads this stream too slowly: over {limit} are still unread "
            "(--dyn-max-stream-buffer)."
        )

    def _send_nowait(self, message: Message) -> None:
        """Run uvicorn's `send` without a task. It suspends only while writing is paused."""
        for _ in self._send(message).__await__():  # drives the coroutine; a pass is a suspension
            raise AssertionError("uvicorn's send suspended although writing was not paused")

    def _start_response(self, status: int, content_type: str) -> Message:
        self.status = status
        self.response_headers["content-type"] = content_type
        headers = [(name.encode(), value.encode()) for name, value in self.response_headers.items()]
        return {"type": "http.response.start", "status": status, "headers": headers}

    async def _read_body(self) -> bytearray:
        body, limit = bytearray(), self._limits.max_body_size
        # HTTP allows any number of leading zeros, and `int` rejects over 4,300 digits.
        announced = int(self.get_header(b"content-length").lstrip("0") or 0)
        if announced <= limit:
            self.memory.check_room(announced)
        while max(announced, len(body)) <= limit:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnected
            # Bytes count as they arrive, so announcing a large body takes no room from others.
            self.memory.grow(len(message.get("body", b"")))
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                self.body_bytes = len(body)
                return body
        raise RequestTooLarge(
            f"The request body is over the limit of {format_size(limit)} (--dyn-max-body-size)."
        )
