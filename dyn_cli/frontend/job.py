"""What the launcher asks of a frontend."""

from msgspec import Struct

from dyn_cli.config.http import DialectSettings, HttpSettings
from dyn_cli.config.limits import Limits, Patience
from dyn_cli.ipc.transport import LinkSettings


class FrontendJob(Struct, frozen=True, kw_only=True):
    listener_fd: int
    address: str
    """Where it offers its share of the status."""
    siblings: list[str]
    http: HttpSettings
    dialects: DialectSettings
    links: LinkSettings | None
    """For workers on other hosts."""
    router: str
    token_cache_size: int
    patience: Patience
    limits: Limits
