"""Keeps web pages from using a server that has no API key.

Such a server relies on being reachable only from its own machine. But a browser on that machine
sends a page's POST without asking first, and CORS only keeps the page from reading the response.
"""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from dyn_cli.core.errors import ForbiddenOrigin

_MAX_ORIGIN_CHARS = 100  # in the error message


def check_origin(origin: str, allowed_origins: Collection[str]) -> None:
    """Raise `ForbiddenOrigin` unless an `Origin` header is allowed, or is on this machine."""
    if not (origin in allowed_origins or "*" in allowed_origins or _is_loopback(origin)):
        raise ForbiddenOrigin(
            f"This server has no API key, so it rejects requests from the web page at "
            f"{origin[:_MAX_ORIGIN_CHARS]!r}. Add that origin to --allowed-origins, or set "
            "--api-key."
        )


def _is_loopback(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        return f".{host}".endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
