"""uvicorn on an inherited socket, with stopping left to the caller."""

import socket
from collections.abc import Generator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from dyn_cli.config.settings import HttpSettings
from dyn_cli.core.errors import ConfigError

_KEEP_ALIVE_S = 75  # above the 60 s of common load balancers, so that they hang up first


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, http: HttpSettings) -> None:
        config = uvicorn.Config(
            _under(http.root_path, app) if http.root_path else app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ssl_certfile=http.ssl_certfile,
            ssl_keyfile=http.ssl_keyfile,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
        )
        try:
            config.load()
        except OSError as error:
            raise ConfigError(
                f"Cannot load the certificate {http.ssl_certfile} with the key "
                f"{http.ssl_keyfile or 'in the same file'}: {error}. --ssl-certfile and "
                "--ssl-keyfile must be matching PEM files, the key without a password."
            ) from error
        super().__init__(config)

    async def serve_on(self, listener_fd: int) -> None:
        await self.serve([socket.socket(fileno=listener_fd)])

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
