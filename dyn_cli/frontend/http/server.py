"""The HTTP server: uvicorn on the launcher's listening socket."""

import random
import socket
import time
from collections.abc import Generator
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from dyn_cli.config.http import HttpSettings
from dyn_cli.config.limits import RequestLimits
from dyn_cli.frontend.http.certificate import CertificateRefresher, load_tls_context
from dyn_cli.frontend.http.connection import HttpConnection
from dyn_cli.frontend.http.connection_limits import ConnectionLimiter
from dyn_cli.frontend.http.history_cache import HistoryCache
from dyn_cli.frontend.job import LISTEN_BACKLOG

_TICKS_PER_CHECK = 5  # uvicorn ticks every 0.1 s


class HttpServer(uvicorn.Server):
    """A uvicorn server that ignores signals, and stops when its owner sets `should_exit`."""

    def __init__(self, app: ASGIApp, http: HttpSettings, limits: RequestLimits) -> None:
        self._limiter = ConnectionLimiter(limits)
        config = uvicorn.Config(
            _mount_at(http.root_path, app) if http.root_path else app,
            http=partial(HttpConnection, limits, self._limiter, HistoryCache(limits)),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_level="error",  # uvicorn would warn of every malformed request
            backlog=LISTEN_BACKLOG,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=limits.keep_alive_timeout_s,  # type: ignore[arg-type]  # a float works
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = load_tls_context(http)
        self._refresher = None
        if config.ssl and http.enable_ssl_refresh:
            self._refresher = CertificateRefresher(config.ssl, http)
        super().__init__(config)

    async def serve_on(self, listener_fd: int) -> None:
        await self.serve([socket.socket(fileno=listener_fd)])

    def stop_accepting(self) -> None:
        """Stop accepting connections. New ones wait at the launcher's socket for a frontend."""
        for server in self.servers if self.started else ():
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()

    def shed_connections(self, share: float) -> None:
        """Close this share of the connections, each after its next response.

        A client that keeps its connection would otherwise never reach a frontend that was added.
        """
        connections = list(self.server_state.connections)
        for connection in random.sample(connections, round(share * len(connections))):
            assert isinstance(connection, HttpConnection)
            connection.is_next_request_last = True

    async def on_tick(self, counter: int) -> bool:
        if not counter % _TICKS_PER_CHECK:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpConnection)
                connection.check_deadlines(now)
            self._limiter.abort_slowest_readers()
            if self._refresher:
                self._refresher.refresh()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Install no handlers: at SIGTERM uvicorn closes the port, but a drain must return 503."""
        yield


def _mount_at(root_path: str, app: ASGIApp) -> ASGIApp:
    """Make routes match with or without the `root_path` prefix.

    uvicorn's own `root_path` setting works only behind a proxy that strips the prefix.
    """
    prefix = "/" + root_path.strip("/")

    async def mounted(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "root_path": prefix.rstrip("/")}, receive, send)

    return mounted
