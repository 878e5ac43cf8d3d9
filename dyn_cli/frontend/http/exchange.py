"""One HTTP request and its answer, on plain ASGI so that a streamed token costs one `send`."""

import re
import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from dyn_cli.core.errors import DynError, InvalidRequest, TooLarge
from dyn_cli.frontend.fields import without_nulls
from dyn_cli.frontend.http.errors import ShowError

MAX_BODY_BYTES = 32 * 2**20

_USABLE_ID = re.compile(r"[\w.:/=-]{1,128}", re.ASCII)  # it goes into headers and logs


class ClientLeft(Exception):
    pass


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, show_error: ShowError) -> None:
        self._receive = receive
        self._send = send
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
        try:
            body = msgspec.json.decode(await self._body())
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequest(f"The body is not valid JSON: {error}") from error
        if not isinstance(body, dict):
            raise InvalidRequest("The body must be a JSON object.")
        return without_nulls(body)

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
            if status == 503:
                self.headers["retry-after"] = "1"
            await self.respond(body, status)
        elif not self.ended:
            await self.write(self._last_words(error), last=True)
        return status

    async def write(self, body: bytes, *, last: bool = False) -> None:
        self.ended = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _begin(self, status: int, content_type: str) -> None:
        self.status = status
        self.headers["content-type"] = content_type
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _body(self) -> bytes:
        parts = []
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            parts.append(message.get("body", b""))
            self.body_bytes += len(parts[-1])
            if self.body_bytes > MAX_BODY_BYTES:
                raise TooLarge(f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")
            if not message.get("more_body"):
                return b"".join(parts)
