"""How links between hosts are made and protected."""

from msgspec import Struct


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
