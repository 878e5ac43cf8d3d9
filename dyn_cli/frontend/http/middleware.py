"""What surrounds every handler: the key check, errors, counting, and knowing who is inside."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from dyn_cli.core.errors import DynError, InvalidApiKey
from dyn_cli.frontend.http.context import ClientLeft, HttpContext
from dyn_cli.frontend.http.errors import ShowError, openai_error

log = logging.getLogger(__name__)

Handler = Callable[[HttpContext], Awaitable[None]]

_CLIENT_LEFT = 499  # nginx's number, for metrics only


class Gate:
    def __init__(self, api_keys: Sequence[str], count: Callable[[str, int], None]) -> None:
        self._api_keys = [key.encode() for key in api_keys]
        self._count = count
        self._inside = 0
        self.empty = asyncio.Event()
        self.empty.set()

    def route(
        self,
        methods: str,
        path: str,
        handler: Handler,
        *,
        public: bool = False,
        errors: ShowError = openai_error,
    ) -> Route:
        return Route(path, _Endpoint(self, path, handler, public, errors), methods=methods.split())

    def fallback(self, handler: Handler) -> "_Endpoint":
        return _Endpoint(self, "other", handler, False, openai_error)

    async def admit(self, endpoint: "_Endpoint", exchange: HttpContext) -> None:
        self._inside += 1
        self.empty.clear()
        status = _CLIENT_LEFT
        try:
            if self._api_keys and not endpoint.public:
                self._check_key(exchange)
            await endpoint.handler(exchange)
            status = exchange.status or status
        except ClientLeft:
            pass
        except DynError as error:
            status = await exchange.fail(error)
        except Exception:
            log.exception("Request %s failed.", exchange.id)
            status = await exchange.fail(DynError("dyn failed. The server's log has more."))
        finally:
            exchange.close()
            self._count(endpoint.path, status)
            self._inside -= 1
            if not self._inside:
                self.empty.set()

    def _check_key(self, exchange: HttpContext) -> None:
        scheme, _, bearer = exchange.header(b"authorization").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", exchange.header(b"x-api-key")
        offered = [key.strip().encode("latin-1") for key in keys]
        if not sum(hmac.compare_digest(key, known) for key in offered for known in self._api_keys):
            exchange.headers["www-authenticate"] = "Bearer"
            raise InvalidApiKey(
                "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key`."
            )


@dataclass(frozen=True, slots=True)
class _Endpoint:
    """An object, because Starlette treats a function as taking a `Request` and not as ASGI."""

    gate: Gate
    path: str
    handler: Handler
    public: bool
    errors: ShowError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.gate.admit(self, HttpContext(scope, receive, send, self.errors))
