"""uvicorn on an inherited socket, with stopping left to the caller."""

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
from dyn_cli.frontend.http.connection import Connection

_KEEP_ALIVE_S = 75  # above the 60 s of common load balancers, so that they hang up first
_TICKS_PER_CHECK = 5
_BACKLOG = 4096


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, http: HttpSettings, limits: RequestLimits) -> None:
        config = uvicorn.Config(
            _under(http.root_path, app) if http.root_path else app,
            http=partial(Connection, limits),  # type: ignore[arg-type]  # it is only called
            ws="none",
            lifespan="off",
            log_level="error",  # it would warn of every malformed request
            backlog=_BACKLOG,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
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
        """New connections wait at the launcher's socket, for the next frontend."""
        for server in self.servers if self.started else ():
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()

    async def on_tick(self, counter: int) -> bool:
        if not counter % _TICKS_PER_CHECK:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, Connection)
                connection.check_deadlines(now)
            if self._refresher:
                self._refresher.refresh()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """uvicorn would close the port at SIGTERM, where a drain keeps answering 503."""
        yield


def _under(root_path: str, app: ASGIApp) -> ASGIApp:
    """Routes match with or without the prefix. uvicorn's own setting needs a proxy to strip it."""
    prefix = "/" + root_path.strip("/")

    async def mounted(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "root_path": prefix.rstrip("/")}, receive, send)

    return mounted
