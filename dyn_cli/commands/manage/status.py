"""`dyn status`: prints the state of running servers and their workers."""

import sys
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import asdict

from dyn_cli.commands.manage.address import ServerAddress, sanitize_for_terminal
from dyn_cli.commands.manage.remote import fetch_remote_status, summarize_remote
from dyn_cli.commands.manage.selector import ServerSelector
from dyn_cli.commands.manage.servers import find_server_or_address, list_running_servers
from dyn_cli.ipc.admin import ServerInfo
from dyn_cli.ipc.control import WorkerUpdate
from dyn_cli.ipc.status import (
    ModelState,
    ServerStatus,
    WorkerState,
    WorkerStatus,
    compute_model_state,
)
from dyn_cli.launcher.console.plain import write_line

# The launcher's states of a worker, in the frontend's terms. Any other counts as dead.
_WORKER_STATES: dict[str, WorkerState] = {
    "starting": "starting",
    "listening": "ready",
    "parked": "parked",
}
# Explanations for the states of a server or a worker whose names do not explain themselves.
_STATE_NOTES = {
    "healing": "a worker is down or restarting, and the log says why",
    "waiting": "the server cannot reach etcd, has found no worker there, or is a follower without "
    "a running leader",
    "changing": "a dyn scale or dyn reload is in progress",
    "asleep": "the model has no worker, and its next request starts one",
    "degraded": "a worker is parked, so capacity is missing",
    "parked": "the worker crashed too often in a row, and is now tried only every "
    "--dyn-parked-retry seconds. Fix the cause, and run `dyn reload` to try at once",
}


def show_status(
    selector: ServerSelector, api_key: str | None, environ: Mapping[str, str], *, as_json: bool
) -> bool:
    """Print the status of a server, and return whether it is ready.

    If nothing selects a server and the output is text, this prints all servers, and returns whether
    all are ready.
    """
    servers = [] if selector.is_set or as_json else list_running_servers(environ)
    if not servers:
        found = find_server_or_address(selector, api_key, environ)
        if isinstance(found, ServerAddress):
            return _show_remote_status(found, as_json=as_json)
        servers = [found]
    infos = [server.describe() for server in servers]
    for server, info in zip(servers, infos, strict=True):
        print_status(info, server.fetch_status(), as_json=as_json)
    return all(info.shown_state == "ready" for info in infos)


def print_status(info: ServerInfo, status: ServerStatus | None, *, as_json: bool) -> None:
    """Print one server. Without a frontend's `status`, the workers are the launcher's view."""
    workers = status.workers if status else [_convert_worker(worker) for worker in info.workers]
    if as_json:
        report = info.summarize() | {"workers": workers} | (asdict(status) if status else {})
        write_line(sys.stdout, msgspec.json.encode(report).decode())
    else:
        heading = f"{info.name}: {info.shown_state} at {info.url}, pid {info.pid}"
        details = _format_details(info.shown_state, len(info.frontends), workers, status)
        write_line(sys.stdout, "\n".join([heading, *details]))


def _show_remote_status(address: ServerAddress, *, as_json: bool) -> bool:
    state, status = fetch_remote_status(address)
    if as_json:
        report = summarize_remote(address, state) | asdict(status)
        write_line(sys.stdout, msgspec.json.encode(report).decode())
    else:
        details = _format_details(state, len(status.frontends), status.workers, status)
        lines = [f"dyn {status.version}: {state} at {address.url}", *details]
        write_line(sys.stdout, sanitize_for_terminal("\n".join(lines)))
    return state == "ready"


def _format_details(
    state: str, num_frontends: int, workers: Sequence[WorkerStatus], status: ServerStatus | None
) -> list[str]:
    has_several_pools = len({worker.pool for worker in workers}) > 1
    rows = [_format_row(worker, shows_pool=has_several_pools) for worker in workers]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if num_frontends > 1:
        lines.append(f"  {num_frontends} frontends")
    models = _list_model_states(workers)
    asleep = [model for model in (status.models if status else ()) if model.state == "asleep"]
    models |= {model.names[0]: model.state for model in asleep}
    if len(models) > 1 or asleep:
        lines += [f"  model {name}: {state}" for name, state in models.items()]
    states = {state, *models.values(), *(worker.state for worker in workers)}
    lines += [f"  ({name}: {note})" for name, note in _STATE_NOTES.items() if name in states]
    return lines


def _list_model_states(workers: Sequence[WorkerStatus]) -> dict[str, ModelState]:
    return {
        name: compute_model_state([(w.state, bool(w.engine)) for w in workers if w.model == name])
        for name in dict.fromkeys(worker.model for worker in workers)
    }


def _format_row(worker: WorkerStatus, *, shows_pool: bool) -> list[str]:
    backend = worker.engine["backend"] if worker.engine else "-"
    restarts = f"{worker.restarts} restart{'' if worker.restarts == 1 else 's'}"
    state = worker.state if worker.role == "both" else f"{worker.state} ({worker.role})"
    row = [worker.id, state, backend, restarts, worker.model]
    return [*row, worker.pool] if shows_pool else row


def _convert_worker(worker: WorkerUpdate) -> WorkerStatus:
    """Convert the launcher's record of a worker, which has no per-rank statistics."""
    return WorkerStatus(
        id=worker.id,
        model=worker.model,
        pool=worker.pool,
        role=worker.role,
        pid=None,
        state=_WORKER_STATES.get(worker.state, "dead"),
        restarts=worker.restarts,
        engine={"backend": worker.engine.backend} if worker.engine else None,
        ranks=[],
    )
