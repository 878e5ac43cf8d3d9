"""The public port. The launcher binds it, so a taken port fails before anything starts."""

import errno
import ipaddress
import socket

from dyn_cli.config.http import HttpSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.frontend.http.certificate import check_certificate

_BACKLOG = 4096
_FIXES: dict[int | None, str] = {
    errno.EADDRINUSE: "Stop what uses it, or pass another --port; --port 0 picks a free one.",
    errno.EACCES: "Ports below 1024 need privileges; pass a higher --port.",
}


def listen(http: HttpSettings) -> socket.socket:
    check_certificate(http)
    try:
        candidates = socket.getaddrinfo(http.host.strip("[]"), http.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(candidates, key=lambda candidate: candidate[0])  # IPv4 first
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        fix = _FIXES.get(number, "Pass an address of this machine as --host.")
        raise ConfigError(
            f"Cannot listen on {http.host} port {http.port}: {cause}. {fix}"
        ) from error


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, http: HttpSettings) -> str:
    """A URL that works from this machine."""
    address, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, http.host.strip("[]"))
    scheme = "https" if http.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
