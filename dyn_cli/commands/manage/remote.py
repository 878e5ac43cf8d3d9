"""The state of a server whose launcher is out of reach, as its HTTP routes report it.

Such a server runs on another machine, in a container, or as another user.
"""

import httpx
import msgspec

from dyn_cli.commands.manage.address import ServerAddress, format_http_error
from dyn_cli.commands.manage.servers import ServerNotRunning
from dyn_cli.core.errors import LaunchError
from dyn_cli.ipc.status import ServerStatus

_HEALTH_TIMEOUT_S = 5


def check_health(address: ServerAddress) -> bool:
    """Return whether `/health` reports success. Raise `ServerNotRunning` if nothing listens."""
    try:
        with address.open_client(_HEALTH_TIMEOUT_S) as http:
            response = http.get("/health")
    except httpx.ReadTimeout:  # the launcher binds the port before a frontend serves it
        return False
    except httpx.HTTPError as error:
        raise ServerNotRunning(str(address.build_connection_error(error))) from error
    # A proxy in front of a starting server responds with 502 or 504, and dyn itself with 503.
    if not (response.is_success or response.is_server_error):
        detail = format_http_error(response.status_code, response.content)
        raise LaunchError(f"{address.url}/health: {detail}")
    return response.is_success


def fetch_remote_status(address: ServerAddress) -> tuple[str, ServerStatus]:
    """Return the server's state, in the terms of `dyn status`, and its `/dyn/status`."""
    try:
        status = msgspec.convert(address.fetch_json("/dyn/status"), ServerStatus)
    except msgspec.ValidationError as error:
        raise LaunchError(
            f"{address.url}/dyn/status is not the status of a dyn server: {error}. Check the URL."
        ) from error
    states = {model.state for model in status.models}
    if status.draining:
        return "stopping", status
    if "restarting" in states:
        return "healing", status
    if not check_health(address):
        is_starting = any(worker.state == "starting" for worker in status.workers)
        return "starting" if is_starting else "waiting", status
    has_parked = any(worker.state == "parked" for worker in status.workers)
    return "degraded" if has_parked else "ready", status


def summarize_remote(address: ServerAddress, state: str) -> dict[str, object]:
    """Return the fields of `ServerInfo.summarize`. Those that only a launcher knows are null."""
    return {"name": None, "url": address.url, "pid": None, "state": state, "log": None}
