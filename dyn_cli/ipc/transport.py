"""The sockets of links: a Unix socket on one host, or TCP with optional TLS between hosts."""

import asyncio
import errno
import ipaddress
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec import Struct

from dyn_cli.core.errors import ConfigError, LinkError
from dyn_cli.ipc.handshake import TIMEOUT_S, authenticate_client, authenticate_to_server


class LinkSettings(Struct, frozen=True, kw_only=True):
    """The addresses, secret and TLS files of links between hosts."""

    secret: str = ""
    """The shared secret, which may be empty only if workers listen on loopback."""
    host: str = "127.0.0.1"
    port: int = 0
    """The first port that a worker tries. If it is taken, the worker tries the following ones."""
    advertised_host: str | None = None
    certfile: str | None = None
    keyfile: str | None = None
    cafile: str | None = None

    @property
    def public_host(self) -> str:
        """The address at which other hosts reach this one's workers."""
        return self.advertised_host or self.host

    def format_address(self, port: int) -> str:
        """Return the URL of a listener on this host."""
        return f"{'tls' if self.certfile else 'tcp'}://{join_host_and_port(self.public_host, port)}"


def join_host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


log = logging.getLogger(__name__)

AcceptLink = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]

_PORTS_TRIED = 1024
# Without this timeout, Linux would keep writing to an unreachable frontend for 15 minutes.
_TCP_USER_TIMEOUT_MS = 60_000


async def connect(
    address: str, settings: LinkSettings | None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect to a worker. With `settings` the connection is over TCP, and is authenticated."""
    if settings is None:
        return await asyncio.open_unix_connection(address)
    url = urlsplit(address)
    if (url.scheme == "tls") != bool(settings.cafile):
        raise LinkError(
            "only one side uses TLS. Workers need --dyn-link-certfile, and frontends "
            "--dyn-link-cafile"
        )
    async with asyncio.timeout(TIMEOUT_S):
        tls = load_frontend_tls(settings)
        reader, writer = await asyncio.open_connection(url.hostname, url.port, ssl=tls)
        try:
            await authenticate_to_server(reader, writer, settings.secret)
        except BaseException:
            writer.transport.abort()
            raise
    return reader, writer


async def listen(accept: AcceptLink, settings: LinkSettings) -> tuple[asyncio.Server, str]:
    """Pass each authenticated frontend to `accept`. Return the server and its public address."""
    logged_kinds: set[str] = set()

    async def authenticate(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await asyncio.wait_for(authenticate_client(reader, writer, settings.secret), TIMEOUT_S)
        except (LinkError, OSError) as error:
            # Log each kind of failure once, so that a stranger cannot fill the log.
            kind = str(error)[:16]
            if kind not in logged_kinds:
                logged_kinds.add(kind)
                peer = writer.get_extra_info("peername") or "?"
                log.warning(
                    "The worker rejected a connection from %s: %s.",
                    peer[0],
                    str(error) or "the handshake timed out",
                )
            writer.close()
            return
        with suppress(AttributeError, OSError):  # only Linux has this option
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_USER_TIMEOUT_MS)
        accept(reader, writer)

    listener, tls = bind(settings), load_worker_tls(settings)
    address = settings.format_address(listener.getsockname()[1])
    return await asyncio.start_server(authenticate, sock=listener, ssl=tls), address


def bind(settings: LinkSettings) -> socket.socket:
    """Return a worker's listening socket. An address other than loopback requires a secret."""
    try:
        found = socket.getaddrinfo(settings.host, None, type=socket.SOCK_STREAM)
        family, _, _, _, (host, *_) = min(found, key=lambda candidate: candidate[0])
        if not (settings.secret or ipaddress.ip_address(host).is_loopback):
            raise ConfigError(
                f"--dyn-link-host {settings.host} is not a loopback address, so links need a "
                "secret. Set DYN_LINK_SECRET to the same value for every worker and frontend."
            )
        for port in range(settings.port, min(settings.port + _PORTS_TRIED, 2**16)):
            try:
                return socket.create_server((host, port), family=family)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        raise OSError(errno.EADDRINUSE, f"no port from {settings.port} on is free")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot listen on {settings.host}: {getattr(error, 'strerror', error)}. Check "
            "--dyn-link-host and --dyn-link-port."
        ) from error


def load_worker_tls(settings: LinkSettings) -> ssl.SSLContext | None:
    if not settings.certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.certfile, settings.keyfile, password="")
    except OSError as error:
        raise ConfigError(
            f"--dyn-link-certfile and --dyn-link-keyfile must be matching PEM files: {error}."
        ) from error
    return context


def load_frontend_tls(settings: LinkSettings) -> ssl.SSLContext | None:
    if not settings.cafile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Workers may appear at any address, so only the certificate authority is checked.
    context.check_hostname = False
    try:
        context.load_verify_locations(settings.cafile)
    except OSError as error:
        raise ConfigError(f"--dyn-link-cafile must be a PEM file: {error}.") from error
    return context
