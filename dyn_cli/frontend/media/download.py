"""Downloads media for a client, without letting the client reach the server's own network."""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache

import httpx

from dyn_cli import __version__
from dyn_cli.frontend.media.source import MediaProblem

_MAX_REDIRECTS = 3
_CONNECT_TIMEOUT_S = 3  # so that there is time left to try a host's next address
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
# A compressed body could grow far beyond the size limit before any of it is counted.
_HEADERS = {"user-agent": f"dyn/{__version__}", "accept-encoding": "identity"}


async def download(
    address: str, allowed_hosts: Collection[str], count_bytes: Callable[[int], None]
) -> bytes:
    """Return the body at an HTTP or HTTPS address. `count_bytes` may raise to end the download."""
    try:
        url, tls = httpx.URL(address), await asyncio.to_thread(_create_tls_context)
        for _ in range(1 + _MAX_REDIRECTS):
            # A transport has no proxy, cookies or redirects, so it connects only where it is told.
            async with httpx.AsyncHTTPTransport(verify=tls) as transport:
                response = await _send(transport, url, allowed_hosts)
                if not response.has_redirect_location:
                    return await _read_body(response, count_bytes)
                url = url.join(response.headers["location"])
    except (httpx.InvalidURL, UnicodeError, OverflowError) as error:
        raise MediaProblem(f"has an invalid URL: {error}") from error
    except httpx.HTTPError as error:
        raise MediaProblem(f"cannot be downloaded: {error or type(error).__name__}") from error
    raise MediaProblem(f"is redirected more than {_MAX_REDIRECTS} times")


async def resolve_host(host: str) -> list[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise MediaProblem(f"is on {host[:100]}, which cannot be resolved") from error
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_public(address: str) -> bool:
    """Return whether an address is on the internet, as is any IPv4 address that it wraps."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        wrapped = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        ip = wrapped or ip.ipv4_mapped or ip.sixtofour or ip
    is_site_local = isinstance(ip, ipaddress.IPv6Address) and ip.is_site_local
    return ip.is_global and not (ip.is_multicast or ip.is_reserved or is_site_local)


@cache
def _create_tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def _send(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, allowed_hosts: Collection[str]
) -> httpx.Response:
    """Connect to an address that was checked. A second look-up could give another one."""
    *earlier, last = await _find_allowed_addresses(url, allowed_hosts)

    async def send_to(address: str) -> httpx.Response:
        request = httpx.Request(
            "GET",
            url.copy_with(host=address),
            headers=_HEADERS | {"host": url.netloc.decode()},
            extensions={
                "sni_hostname": url.raw_host.decode(),
                "timeout": {"connect": _CONNECT_TIMEOUT_S},
            },
        )
        return await transport.handle_async_request(request)

    for address in earlier:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await send_to(address)
    return await send_to(last)


async def _find_allowed_addresses(url: httpx.URL, allowed_hosts: Collection[str]) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 2**16:
        raise MediaProblem("does not lead to a valid http or https URL")
    if url.userinfo:
        raise MediaProblem("has a user name in its URL. Send the file as a data: URL instead")
    if allowed_hosts and url.host not in map(str.lower, allowed_hosts):
        raise MediaProblem(f"is on {url.host[:100]}, which is not among --allowed-media-domains")
    addresses = await resolve_host(url.raw_host.decode())
    if not (allowed_hosts or all(map(is_public, addresses))):
        raise MediaProblem(
            f"is on {url.host[:100]}, which has a private address. Send the file as a data: URL, "
            "or start dyn with that host among --allowed-media-domains"
        )
    return addresses


async def _read_body(response: httpx.Response, count_bytes: Callable[[int], None]) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise MediaProblem(f"cannot be downloaded: its server sent HTTP {response.status_code}")
    chunks = []
    async for chunk in response.aiter_raw():
        count_bytes(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)
