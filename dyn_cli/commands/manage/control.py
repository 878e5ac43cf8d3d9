"""`dyn wait`, `dyn stop`, `dyn scale`, `dyn reload` and `dyn logs`."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.commands.manage.remote import check_health, summarize_remote
from dyn_cli.commands.manage.selector import ServerSelector
from dyn_cli.commands.manage.servers import (
    RunningServer,
    ServerNotRunning,
    find_server,
    find_server_or_address,
    list_running_servers,
)
from dyn_cli.commands.manage.status import print_status
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.ipc.admin import ChangeRequest, ReloadRequest, ScaleRequest, ServerInfo
from dyn_cli.launcher.admin.registry import ServerRegistry
from dyn_cli.launcher.console.plain import Console, write_line

_POLL_INTERVAL_S = 0.1
# In `dyn serve & dyn wait`, the server has not registered yet when the wait begins.
_REGISTRATION_TIMEOUT_S = 10


def wait_until_ready(
    selector: ServerSelector, environ: Mapping[str, str], timeout_s: float | None
) -> dict[str, object]:
    """Poll a server until it is ready, and return its summary.

    Raise if it stops, exits or exceeds `timeout_s`.
    """
    started_at = time.monotonic()
    registration_timeout_s = _REGISTRATION_TIMEOUT_S if timeout_s is None else timeout_s
    server: RunningServer | ServerAddress | None = None
    has_responded = False
    while True:
        waited_s = time.monotonic() - started_at
        try:
            if not isinstance(server, RunningServer):  # a launcher binds its port, then registers
                server = find_server_or_address(selector, None, environ)
            state, summary = _fetch_state(server)
        except ServerNotRunning:
            has_exited = has_responded or isinstance(server, RunningServer)
            if has_exited or waited_s >= registration_timeout_s:
                raise
        else:
            has_responded = True
            if state == "ready":
                return summary
            if state == "stopping" or (timeout_s is not None and waited_s >= timeout_s):
                raise LaunchError(
                    f"The server {summary['name'] or summary['url']} is not ready after "
                    f"{waited_s:.0f} s: it is {state}."
                )
        time.sleep(_POLL_INTERVAL_S)


def _fetch_state(server: RunningServer | ServerAddress) -> tuple[str, dict[str, object]]:
    if isinstance(server, RunningServer):
        info = server.describe()
        return info.state, info.summarize()
    state = "ready" if check_health(server) else "failing its health check"
    return state, summarize_remote(server, state)


def stop_server(selector: ServerSelector, environ: Mapping[str, str], *, force: bool) -> None:
    server = find_server(selector, environ)
    server.stop(force=force)
    Console().info(f"Stopped {server.name}.")


def change_server(
    request: ChangeRequest,
    selector: ServerSelector,
    environ: Mapping[str, str],
    *,
    as_json: bool,
) -> None:
    """Change a server, show the launcher's progress, and print the new status."""
    server = find_server(selector, environ)
    _check_release(server, request)
    info = server.send(request, Console().log_line)
    status = server.fetch_status()
    if status:
        # A frontend may still list workers that the launcher has just removed.
        current_ids = {worker.id for worker in info.workers}
        status.workers = [worker for worker in status.workers if worker.id in current_ids]
    print_status(info, status, as_json=as_json)


def _check_release(server: RunningServer, request: ChangeRequest) -> None:
    """Reject what a launcher of the first release cannot do. It would read 1..8 as 1."""
    is_fixed_scale = isinstance(request, ScaleRequest) and request.max_workers is None
    if not (is_fixed_scale or isinstance(request, ReloadRequest) or server.describe().version):
        raise LaunchError(
            f"The server {server.name} runs an older release of dyn, which can only be reloaded or "
            "scaled to a fixed number. Restart it with this release."
        )


def print_logs(selector: ServerSelector, environ: Mapping[str, str], *, follow: bool) -> None:
    """Print the log of a detached server, or the last log of one that has exited."""
    server = None
    try:
        server = find_server(selector, environ)
        log_path = _get_log_path(server.describe())
    except ServerNotRunning:
        last_log = _find_last_log(selector, ServerRegistry.open(environ))
        if last_log is None:
            raise
        log_path = last_log
    if Path(f"{log_path}.1").exists():
        write_line(sys.stderr, f"Earlier lines are in {log_path}.1.")
    with suppress(BrokenPipeError, KeyboardInterrupt):
        while _copy_log(log_path, lambda: follow and server in list_running_servers(environ)):
            pass


def _copy_log(path: Path, keep_following: Callable[[], bool]) -> bool:
    """Copy one log file to stdout, and return whether a rotation has put a new one in its place."""
    with path.open("rb") as log:
        while True:
            # Check before reading, so that the last read comes after the file's last line.
            is_followed = keep_following()
            is_rotated = False
            with suppress(FileNotFoundError):  # The rotation is halfway.
                is_rotated = not os.path.samestat(path.stat(), os.fstat(log.fileno()))
            while data := log.read(2**16):
                os.write(sys.stdout.fileno(), data)
            if is_rotated or not is_followed:
                return is_rotated
            time.sleep(_POLL_INTERVAL_S)


def _get_log_path(info: ServerInfo) -> Path:
    if info.log is None:
        raise ConfigError(
            f"The server {info.name} has no log file, because it logs to the terminal that started "
            "it. Only a server started with --dyn-detach has one."
        )
    return Path(info.log)


def _find_last_log(selector: ServerSelector, registry: ServerRegistry) -> Path | None:
    """Return the log of the selected server, or the most recent log if no flag selects one."""
    name = selector.name
    if selector.http_url and not selector.is_from_environment:
        if selector.local_port is None:
            return None
        name = f"port-{selector.local_port}"  # only a default name tells a server's port
    paths = [path for path in registry.directory.glob("*.log") if name in (None, path.stem)]
    return max(paths, key=lambda path: path.stat().st_mtime, default=None)
