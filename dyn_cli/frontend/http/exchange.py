"""One HTTP request and its answer, on plain ASGI so that a streamed token costs one `send`."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import msgspec
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from dyn_cli.core.errors import DynError, TooLarge, TooSlow
from dyn_cli.core.sizes import size_text
from dyn_cli.frontend.http.body import decode_body
from dyn_cli.frontend.http.connection import Connection
from dyn_cli.frontend.http.errors import ShowError

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

_INLINE_BYTES = 2**16
_USABLE_ID = re.compile(r"[\w.:/=-]{1,128}", re.ASCII)  # it goes into headers and logs


class ClientLeft(Exception):
    pass


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, show_error: ShowError) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self._connection: Connection = scope["extensions"]["dyn.connection"]["self"]
        self.limits = self._connection.limits
        self.arrived_at = time.monotonic()
        self.path_params: dict[str, str] = scope.get("path_params", {})
        self.request_headers = Headers(scope=scope)
        offered = self.request_headers.get("x-request-id", "")
        self.id = offered if _USABLE_ID.fullmatch(offered) else secrets.token_hex(16)
        self.headers = {"x-request-id": self.id}
        self.body_bytes = 0
        self.status: int | None = None
        """Set once the answer has begun."""
        self.ended = False
        self.show_error = show_error
        self._last_words: Callable[[DynError], bytes] = lambda _: b""

    async def json(self) -> dict[str, Any]:
        """The body, whatever its content type says, without the fields that are null."""
        return await self.digest(decode_body, await self._body(), self.limits)

    async def digest(self, work: Callable[[*Args], Result], *args: *Args) -> Result:
        """Does work that grows with the body: on a thread, if it would hold up others' streams."""
        if self.body_bytes <= _INLINE_BYTES:
            return work(*args)
        return await asyncio.to_thread(work, *args)

    async def client_left(self) -> None:
        """Call after reading the body. Raises if the client goes before the answer has ended."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.ended:
            raise ClientLeft

    async def respond(self, content: object, status: int = 200) -> None:
        await self.respond_bytes(msgspec.json.encode(content), "application/json", status)

    async def respond_bytes(self, body: bytes, content_type: str, status: int = 200) -> None:
        self.headers["content-length"] = str(len(body))
        await self._begin(status, content_type)
        await self.write(body, last=True)

    async def begin_stream(self, content_type: str, on_error: Callable[[DynError], bytes]) -> None:
        self._last_words = on_error
        self.headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._begin(200, content_type)

    async def fail(self, error: DynError) -> int:
        """Returns the status that the error has, though a stream's was sent long ago."""
        status, body = self.show_error(error)
        if self.status is None:
            if status in (429, 503):
                self.headers["retry-after"] = "1"
            await self.respond(body, status)
        elif not self.ended:
            await self.write(self._last_words(error), last=True)
        return status

    async def write(self, body: bytes, *, last: bool = False) -> None:
        if not last and self._connection.is_backlogged:
            limit = size_text(self.limits.max_stream_buffer)
            raise TooSlow(f"Over {limit} of this stream were not read (--dyn-max-stream-buffer).")
        self.ended = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _begin(self, status: int, content_type: str) -> None:
        self.status = status
        self.headers["content-type"] = content_type
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _body(self) -> bytearray:
        body, limit = bytearray(), self.limits.max_body_size
        announced = int(self.request_headers.get("content-length", 0))
        while max(announced, len(body)) <= limit:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                self.body_bytes = len(body)
                return body
        raise TooLarge(f"The body is over the limit of {size_text(limit)} (--dyn-max-body-size).")
