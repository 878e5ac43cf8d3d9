"""The steps around every handler: authentication, error responses and reporting."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from dyn_cli.config.http import HttpSettings
from dyn_cli.core.errors import DynError, InvalidApiKey
from dyn_cli.frontend.http.context import ClientDisconnected, HttpContext
from dyn_cli.frontend.http.errors import ErrorRenderer, render_openai_error
from dyn_cli.frontend.http.origin import check_origin

log = logging.getLogger(__name__)

Handler = Callable[[HttpContext], Awaitable[None]]

CLIENT_DISCONNECTED = 499  # nginx's status for this case, which no client ever gets


class RequestObserver(Protocol):
    """The receiver of each request's start and end. `route` is the pattern that has matched."""

    def on_request_started(self, route: str, http: HttpContext) -> None: ...

    def on_request_ended(self, route: str, status: int, http: HttpContext) -> None: ...


class RequestMiddleware:
    """Wraps handlers to check the API key, turn errors into responses and report requests."""

    def __init__(self, settings: HttpSettings, observer: RequestObserver) -> None:
        self._api_keys = [key.encode() for key in settings.api_keys]
        self._allowed_origins = settings.allowed_origins
        self._observer = observer
        self._num_open_requests = 0
        self.idle = asyncio.Event()
        """Set while no request is being handled."""
        self.idle.set()

    def build_route(
        self,
        methods: str,
        path: str,
        handler: Handler,
        body: type[Struct] | None = None,
        *,
        public: bool = False,
        render_error: ErrorRenderer = render_openai_error,
    ) -> Route:
        """Return a route for the space-separated `methods`. A `public` route needs no API key."""
        endpoint = HttpEndpoint(self, path, handler, public, render_error, body)
        return Route(path, endpoint, methods=methods.split())

    def build_fallback(self, handler: Handler) -> ASGIApp:
        """Return the app for requests that match no route, which metrics label as `other`."""
        return HttpEndpoint(self, "other", handler, False, render_openai_error)

    async def handle(self, endpoint: "HttpEndpoint", http: HttpContext) -> None:
        self._num_open_requests += 1
        self.idle.clear()
        status, task = CLIENT_DISCONNECTED, asyncio.current_task()
        assert task
        try:
            self._observer.on_request_started(endpoint.path, http)
            http.cancel_on_disconnect(task)
            if self._api_keys:
                self._check_api_key(http, is_required=not endpoint.is_public)
            elif http.get_header(b"origin") and not endpoint.is_public:
                check_origin(http.get_header(b"origin"), self._allowed_origins)
            if not endpoint.is_public:  # a liveness probe must not fail because the server is busy
                http.check_connection_limit()
            await endpoint.handler(http)
            status = http.status or status
        except ClientDisconnected:
            pass
        except asyncio.CancelledError:
            if not http.is_disconnected:
                raise
        except DynError as error:
            http.close()  # so that a disconnect cannot interrupt the next line
            status = await http.fail(error)
        except Exception:
            log.exception("Request %s failed.", http.request_id)
            http.close()
            status = await http.fail(DynError("Internal error in dyn. See the server's log."))
        finally:
            http.close()
            self._num_open_requests -= 1
            if not self._num_open_requests:
                self.idle.set()
            self._observer.on_request_ended(endpoint.path, status, http)

    def _check_api_key(self, http: HttpContext, *, is_required: bool) -> None:
        scheme, _, bearer = http.get_header(b"authorization").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", http.get_header(b"x-api-key")
        offered = [key.strip().encode("latin-1") for key in keys]
        # Make every comparison, so that the time taken does not reveal which key matched.
        matches = [hmac.compare_digest(key, known) for key in offered for known in self._api_keys]
        http.is_authenticated = any(matches)
        if http.is_authenticated:
            http.api_key_index = matches.index(True) % len(self._api_keys)
        elif is_required:
            http.response_headers["www-authenticate"] = "Bearer"
            raise InvalidApiKey(
                "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key`."
            )


@dataclass(frozen=True, slots=True)
class HttpEndpoint:
    """A handler as an ASGI app. Starlette would call a plain function with a `Request` instead."""

    middleware: RequestMiddleware
    path: str
    handler: Handler
    is_public: bool
    render_error: ErrorRenderer
    body: type[Struct] | None = None
    """The class that describes the request's JSON body in /openapi.json."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.middleware.handle(self, HttpContext(scope, receive, send, self.render_error))
