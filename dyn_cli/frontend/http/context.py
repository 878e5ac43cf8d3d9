"""One HTTP request and its answer, on plain ASGI so that a streamed token costs one `send`."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import msgspec
from starlette.types import Message, Receive, Scope, Send

from dyn_cli.core.errors import ClientTimeout, DynError, RequestTooLarge
from dyn_cli.core.sizes import format_size
from dyn_cli.frontend.http.body import decode_body
from dyn_cli.frontend.http.connection import Connection
from dyn_cli.frontend.http.errors import ShowError

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

_INLINE_BYTES = 2**16
_USABLE_ID = re.compile(r"[\w.:/=-]{1,128}", re.ASCII)  # it goes into headers and logs


class ClientLeft(Exception):
    pass


class HttpContext:
    def __init__(self, scope: Scope, receive: Receive, send: Send, show_error: ShowError) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self._connection: Connection = scope["extensions"]["dyn.connection"]["self"]
        self.limits = self._connection.limits
        self.arrived_at = time.monotonic()
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self._request_headers: dict[bytes, bytes] = dict(scope["headers"])
        offered = self.header(b"x-request-id")
        self.id = offered if _USABLE_ID.fullmatch(offered) else secrets.token_hex(16)
        self.headers = {"x-request-id": self.id}
        self.body_bytes = 0
        self.status: int | None = None
        """Set once the answer has begun."""
        self.ended = False
        self.writes = 0
        self._on_loss: Callable[[], None] | None = None
        self.show_error = show_error
        self._last_words: Callable[[DynError], bytes] = lambda _: b""

    def header(self, name: bytes) -> str:
        """Of the request, by its name in small letters."""
        return self._request_headers.get(name, b"").decode("latin-1")

    async def json(self) -> dict[str, Any]:
        """The body, whatever its content type says, without the fields that are null."""
        return await self.digest(decode_body, await self._body(), self.limits)

    async def digest(self, work: Callable[[*Args], Result], *args: *Args) -> Result:
        """Does work that grows with the body: on a thread, if it would hold up others' streams."""
        if self.body_bytes <= _INLINE_BYTES:
            return work(*args)
        return await asyncio.to_thread(work, *args)

    def when_client_leaves(self, fail: Callable[[Exception], None]) -> None:
        """Until `close`."""
        self._on_loss = lambda: fail(ClientLeft())
        self._connection.on_loss = self._on_loss
        if self._connection.transport.is_closing():
            self._on_loss()

    def close(self) -> None:
        if self._connection.on_loss is self._on_loss:  # or the next request has begun
            self._connection.on_loss = None
        self._on_loss = None

    async def respond(self, content: object, status: int = 200) -> None:
        await self.respond_bytes(msgspec.json.encode(content), "application/json", status)

    async def respond_bytes(self, body: bytes, content_type: str, status: int = 200) -> None:
        self.headers["content-length"] = str(len(body))
        await self._send(self._start(status, content_type))
        await self.finish(body)

    def begin_stream(self, content_type: str, on_error: Callable[[DynError], bytes]) -> None:
        self._check_is_read()
        self._last_words = on_error
        self.headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}
        self._send_now(self._start(200, content_type))

    def write_now(self, body: bytes) -> None:
        self._check_is_read()
        self.writes += 1
        self._send_now({"type": "http.response.body", "body": body, "more_body": True})

    async def finish(self, body: bytes) -> None:
        self.ended = True
        await self._send({"type": "http.response.body", "body": body})

    async def fail(self, error: DynError) -> int:
        """Returns the status that the error has, though a stream's was sent long ago."""
        status, body = self.show_error(error)
        if self.status is None:
            if status in (429, 503):
                self.headers["retry-after"] = "1"
            await self.respond(body, status)
        elif not self.ended:
            await self.finish(self._last_words(error))
        return status

    def _check_is_read(self) -> None:
        if self._connection.flow.write_paused:
            limit = format_size(self.limits.max_stream_buffer)
            raise ClientTimeout(
                f"Over {limit} of this stream were not read (--dyn-max-stream-buffer)."
            )

    def _send_now(self, message: Message) -> None:
        """uvicorn's `send` waits only while writing is paused, so it runs through in one go."""
        for _ in self._send(message).__await__():
            raise AssertionError("the server's send has waited")

    def _start(self, status: int, content_type: str) -> Message:
        self.status = status
        self.headers["content-type"] = content_type
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        return {"type": "http.response.start", "status": status, "headers": headers}

    async def _body(self) -> bytearray:
        body, limit = bytearray(), self.limits.max_body_size
        announced = int((self.header(b"content-length") or "").lstrip("0") or 0)
        while max(announced, len(body)) <= limit:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                self.body_bytes = len(body)
                return body
        raise RequestTooLarge(
            f"The body is over the limit of {format_size(limit)} (--dyn-max-body-size)."
        )
