"""A frontend's settings, in their own module so that the launcher need not import the server."""

from msgspec import Struct

from dyn_cli.config.http import ApiSettings, HttpSettings
from dyn_cli.config.limits import AutoscalingSettings, FaultToleranceSettings, RequestLimits
from dyn_cli.config.tracing import TracingSettings
from dyn_cli.ipc.transport import LinkSettings

LISTEN_BACKLOG = 4096
"""The backlog of the HTTP socket. The launcher and uvicorn both call `listen` on it."""


class FrontendJob(Struct, frozen=True, kw_only=True):
    """The first message that the launcher sends to a frontend process."""

    listener_fd: int
    """The listening socket, which the launcher owns and all frontends share."""
    address: str
    """The path of the Unix socket on which this frontend serves its `FrontendSnapshot`."""
    siblings: list[str]
    """The `address` of each of the server's other frontends."""
    label: str = ""
    """The `frontend` label of its metrics, which is empty for a server that starts with one."""
    response_store: str
    """The path of the Unix socket on which the launcher serves stored responses."""
    http: HttpSettings
    api: ApiSettings
    links: LinkSettings | None
    """How to connect to workers on other hosts, or None if all workers are local."""
    router: str
    """The name of the routing policy."""
    min_split_tokens: int
    tracing: TracingSettings | None
    autoscaling: AutoscalingSettings
    admin_socket: str
    """The path of the launcher's admin socket, to which the admin routes pass their requests."""
    trace_salt: str
    """The secret with which all of a server's frontends hash the blocks of a recorded trace."""
    token_cache_size: int
    fault_tolerance: FaultToleranceSettings
    limits: RequestLimits
