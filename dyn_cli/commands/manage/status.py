"""`dyn status`: prints the state of running servers and their workers."""

import sys
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import asdict

from dyn_cli.commands.manage.servers import find_server, list_running_servers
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


def show_status(name: str | None, environ: Mapping[str, str], *, as_json: bool) -> bool:
    """Print the status of a server, and return whether it is ready.

    If nothing selects a server and the output is text, this prints all servers, and returns whether
    all are ready.
    """
    shows_all = not (name or as_json or environ.get("DYN_URL"))
    servers = list_running_servers(environ) if shows_all else []
    if not servers:
        servers = [find_server(name, environ)]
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
        write_line(sys.stdout, _format_status(info, workers, status))


def _format_status(
    info: ServerInfo, workers: Sequence[WorkerStatus], status: ServerStatus | None
) -> str:
    has_several_pools = len({worker.pool for worker in workers}) > 1
    rows = [_format_row(worker, shows_pool=has_several_pools) for worker in workers]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{info.name}: {info.shown_state} at {info.url}, pid {info.pid}"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(info.frontends) > 1:
        lines.append(f"  {len(info.frontends)} frontends")
    models = _list_model_states(workers)
    asleep = [model for model in (status.models if status else ()) if model.state == "asleep"]
    models |= {model.names[0]: model.state for model in asleep}
    if len(models) > 1 or asleep:
        lines += [f"  model {name}: {state}" for name, state in models.items()]
    states = {info.shown_state, *models.values(), *(worker.state for worker in workers)}
    lines += [f"  ({state}: {note})" for state, note in _STATE_NOTES.items() if state in states]
    return "\n".join(lines)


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
