"""Where a link goes: a socket's path, or between hosts `tcp://` or `tls://HOST:PORT`."""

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
    secret: str = ""
    """Empty is good only on loopback."""
    host: str = "127.0.0.1"
    port: int = 0
    """The first of those that workers try."""
    advertised_host: str | None = None
    certfile: str | None = None
    keyfile: str | None = None
    cafile: str | None = None


log = logging.getLogger(__name__)

Accept = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]

_PORTS_TRIED = 1024
_UNACKNOWLEDGED_MS = 60_000  # or a frontend that was cut off would be written to for 15 minutes


async def connect(
    address: str, settings: LinkSettings | None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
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


async def listen(accept: Accept, settings: LinkSettings) -> tuple[asyncio.Server, str]:
    """`accept` gets only those that have proved themselves. Returns the address too."""
    reasons: set[str] = set()

    async def screen(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await asyncio.wait_for(authenticate_client(reader, writer, settings.secret), TIMEOUT_S)
        except (LinkError, OSError) as error:
            # Once for each kind: a stranger must not be able to fill the log.
            if (kind := str(error)[:16]) not in reasons:
                reasons.add(kind)
                peer = writer.get_extra_info("peername") or "?"
                log.warning(
                    "A link from %s was refused: %s.",
                    peer[0],
                    str(error) or "it is silent",
                )
            writer.close()
            return
        with suppress(AttributeError, OSError):  # Linux has it
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        accept(reader, writer)

    listener, tls = bind(settings), load_worker_tls(settings)
    host, port = settings.advertised_host or settings.host, listener.getsockname()[1]
    address = f"{'tls' if tls else 'tcp'}://{f'[{host}]' if ':' in host else host}:{port}"
    return await asyncio.start_server(screen, sock=listener, ssl=tls), address


def bind(settings: LinkSettings) -> socket.socket:
    """Refuses to go beyond loopback without a secret."""
    try:
        found = socket.getaddrinfo(settings.host, None, type=socket.SOCK_STREAM)
        family, _, _, _, (host, *_) = min(found, key=lambda candidate: candidate[0])
        if not (settings.secret or ipaddress.ip_address(host).is_loopback):
            raise ConfigError(
                f"--dyn-link-host {settings.host} is beyond loopback, so links need a secret. Set "
                "DYN_LINK_SECRET, the same for every worker and frontend."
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
    context.check_hostname = False  # workers come and go at any address; only this CA is trusted
    try:
        context.load_verify_locations(settings.cafile)
    except OSError as error:
        raise ConfigError(f"--dyn-link-cafile must be a PEM file: {error}.") from error
    return context
