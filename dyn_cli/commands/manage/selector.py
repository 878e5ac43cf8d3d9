"""The choice of a server on a command line: by name, by port or by URL."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from dyn_cli.commands.manage.address import ServerAddress, strip_api_path
from dyn_cli.core.errors import ConfigError

# The names by which a client reaches a server that listens on loopback or on every address.
_OWN_HOSTS = frozenset({"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"})
_LAUNCHER_SCHEMES = ("etcd://", "etcds://", "tcp://")  # of a `dyn worker`, and of a follower
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSelector:
    """The server that a command addresses. At most one of `name`, `port` and `url` is set."""

    name: str | None = None
    port: int | None = None
    url: str | None = None
    is_from_environment: bool = False
    """Whether `url` is `DYN_URL`, which `dyn run` sets."""

    @classmethod
    def resolve(
        cls, name: str | None, port: int | None, url: str | None, environ: Mapping[str, str]
    ) -> Self:
        """Combine the flags with the environment. A flag overrides `DYN_NAME`, then `DYN_URL`."""
        if url is not None and not url.startswith(_LAUNCHER_SCHEMES):
            ServerAddress.parse(url)  # an empty variable in a script must not select some server
        if (port or url) and name == environ.get("DYN_NAME"):  # typer has filled the name in
            name = None
        given = [
            what
            for what, value in (("A URL", url), ("--port", port), ("--dyn-name", name))
            if value
        ]
        if len(given) > 1:
            raise ConfigError(f"{given[0]} and {given[1]} both choose the server. Keep one.")
        if given:
            return cls(name=name or None, port=port, url=url)
        return cls(url=environ.get("DYN_URL") or None, is_from_environment=True)

    @property
    def is_set(self) -> bool:
        return bool(self.name or self.port or self.url)

    @property
    def http_url(self) -> str | None:
        """The URL to try if none of the user's own servers matches."""
        return f"http://127.0.0.1:{self.port}" if self.port else self.url

    @property
    def may_serve_http(self) -> bool:
        """Whether `http_url` is worth trying. A `dyn worker` has a URL, but no HTTP routes."""
        return bool(self.http_url) and not (self.url or "").startswith(_LAUNCHER_SCHEMES)

    @property
    def local_port(self) -> int | None:
        """The port of this machine that is selected, by `port` or by a URL on loopback."""
        endpoint = _find_endpoint(self.url) if self.url else None
        return endpoint[1] if endpoint and endpoint[0] == "localhost" else self.port

    def describe(self) -> str:
        """Return a phrase for messages, such as `server on port 8000`."""
        if self.name:
            return f"server named {self.name}"
        if self.port:
            return f"server on port {self.port}"
        if self.url and self.is_from_environment:
            return f"server at DYN_URL ({self.url})"
        return f"server at {self.url}" if self.url else "server"

    def matches_url(self, server_url: str) -> bool:
        """Return whether `port` or `url` selects the server that reports `server_url`."""
        endpoint = _find_endpoint(server_url)
        if not self.url:
            return endpoint is not None and endpoint[1] == self.port
        if server_url == strip_api_path(self.url):
            return True
        return endpoint is not None and endpoint == _find_endpoint(self.url)


def _find_endpoint(url: str) -> tuple[str, int] | None:
    """Return the host and the port of an HTTP server's own URL, and None for any other URL.

    A `dyn worker` reports etcd's URL, and a URL with a path leads to a proxy.
    """
    try:
        parts = urlsplit(ServerAddress.parse(url).url)
    except ConfigError:
        return None
    if parts.path or not parts.hostname:
        return None
    host = "localhost" if parts.hostname in _OWN_HOSTS else parts.hostname
    return host, parts.port or _DEFAULT_PORTS[parts.scheme]
