"""The socket on which a server accepts HTTP connections.

The launcher binds it and passes it to the frontends, so a taken port fails before anything starts.
"""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dyn_cli.config.http import UNIX_SCHEME, HttpSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.frontend.http.certificate import load_tls_context
from dyn_cli.frontend.job import LISTEN_BACKLOG

_FIX_BY_ERRNO: dict[int | None, str] = {
    errno.EADDRINUSE: "Stop the program that uses it, or pass another --port (--port 0 picks one).",
    errno.EACCES: "Ports below 1024 need privileges. Pass a higher --port.",
}


@contextmanager
def listen(http: HttpSettings) -> Iterator[socket.socket]:
    """Yield a socket that listens on `--uds`, or on `--host` and `--port`."""
    load_tls_context(http)  # so that a bad certificate also fails before anything starts
    with _listen_on_path(Path(http.uds)) if http.uds else _listen_on_port(http) as listener:
        yield listener


def _listen_on_port(http: HttpSettings) -> socket.socket:
    try:
        candidates = socket.getaddrinfo(http.host.strip("[]"), http.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(candidates, key=lambda candidate: candidate[0])  # IPv4 first
        return socket.create_server(address, family=family, backlog=LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        fix = _FIX_BY_ERRNO.get(
            getattr(error, "errno", None), "Pass an address of this machine as --host."
        )
        raise ConfigError(
            f"Cannot listen on {http.host} port {http.port}: {_describe_error(error)}. {fix}"
        ) from error


@contextmanager
def _listen_on_path(path: Path) -> Iterator[socket.socket]:
    try:
        if path.is_socket() and _is_abandoned(path):  # a killed server leaves its socket file
            path.unlink()
        listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=LISTEN_BACKLOG)
    except OSError as error:
        fix = "Pass a short path in a directory that exists and that you can write to."
        if error.errno == errno.EADDRINUSE:
            fix = "Stop the server that uses it, or pass a path where no file exists."
        raise ConfigError(
            f"--uds: cannot listen on {path}: {_describe_error(error)}. {fix}"
        ) from error
    try:
        with listener:
            yield listener
    finally:
        # A server that started while this one was draining has put its own socket there.
        if path.is_socket() and _is_abandoned(path):
            path.unlink(missing_ok=True)


def _is_abandoned(path: Path) -> bool:
    """Return whether no process listens on a socket file."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) == errno.ECONNREFUSED


def _describe_error(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]


def is_local(listener: socket.socket) -> bool:
    """Return whether only this machine can connect."""
    if listener.family == socket.AF_UNIX:
        return True
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def build_default_name(listener: socket.socket) -> str:
    """Return the name under which `dyn status` lists a server that was given none."""
    return "uds" if listener.family == socket.AF_UNIX else f"port-{listener.getsockname()[1]}"


def build_url(listener: socket.socket, http: HttpSettings) -> str:
    """Return a URL at which a client on this machine can reach the listener."""
    if http.uds:
        return f"{UNIX_SCHEME}{http.uds}"
    address, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, http.host.strip("[]"))
    scheme = "https" if http.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
