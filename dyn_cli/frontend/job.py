"""What the launcher asks of a frontend."""

from msgspec import Struct

from dyn_cli.config.http import ApiSettings, HttpSettings
from dyn_cli.config.limits import FaultToleranceSettings, RequestLimits
from dyn_cli.ipc.transport import LinkSettings


class FrontendJob(Struct, frozen=True, kw_only=True):
    listener_fd: int
    address: str
    """Where it offers its share of the status."""
    siblings: list[str]
    http: HttpSettings
    api: ApiSettings
    links: LinkSettings | None
    """For workers on other hosts."""
    router: str
    token_cache_size: int
    fault_tolerance: FaultToleranceSettings
    limits: RequestLimits
