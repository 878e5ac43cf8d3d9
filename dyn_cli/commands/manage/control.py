"""`dyn status`, `wait`, `stop`, `scale`, `reload` and `logs`."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from dyn_cli.commands.manage.servers import ServerNotRunning, find_server, list_running_servers
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.ipc.admin import AdminRequest, ServerInfo, StopRequest
from dyn_cli.ipc.control import WorkerUpdate
from dyn_cli.ipc.status import ServerStatus, WorkerState, WorkerStatus
from dyn_cli.launcher.admin.registry import ServerRegistry
from dyn_cli.launcher.console.plain import Console, write_line

_POLL_S = 0.1
_APPEAR_S = 10  # `dyn serve &` has no record for its first moments
_ANSWER_S = 10
_STATES: dict[str, WorkerState] = {"starting": "starting", "listening": "ready", "parked": "parked"}


def status(name: str | None, environ: Mapping[str, str], *, as_json: bool) -> bool:
    """False unless all that are shown are ready. Without a name, text shows every tree."""
    shows_all = not (name or as_json or environ.get("DYN_URL"))
    trees = (list_running_servers(environ) if shows_all else []) or [find_server(name, environ)]
    described = [tree.describe() for tree in trees]
    for tree, about in zip(trees, described, strict=True):
        _show(about, tree.status(), as_json=as_json)
    return all(about.state == "ready" for about in described)


def wait(name: str | None, environ: Mapping[str, str], timeout_s: float | None) -> ServerInfo:
    started, tree = time.monotonic(), None
    while True:
        waited_s = time.monotonic() - started
        try:
            tree = tree or find_server(name, environ)
            if (about := tree.describe()).state == "ready":
                return about
        except ServerNotRunning:
            if tree or waited_s >= (_APPEAR_S if timeout_s is None else timeout_s):
                raise
        else:
            if about.state == "stopping" or (timeout_s is not None and waited_s >= timeout_s):
                raise LaunchError(f"{about.name} is {about.state} after {waited_s:.0f} s.")
        time.sleep(_POLL_S)


def stop(name: str | None, environ: Mapping[str, str], *, force: bool) -> None:
    tree = find_server(name, environ)
    tree.order(StopRequest(force), timeout_s=_ANSWER_S)
    Console().say(f"Stopped {tree.name}.")


def change(
    order: AdminRequest, name: str | None, environ: Mapping[str, str], *, as_json: bool
) -> None:
    tree = find_server(name, environ)
    about = tree.order(order, Console().line)
    if found := tree.status():  # a frontend may not have heard yet of those that were removed
        staying = {worker.id for worker in about.workers}
        found.workers = [worker for worker in found.workers if worker.id in staying]
    _show(about, found, as_json=as_json)


def logs(name: str | None, environ: Mapping[str, str], *, follow: bool) -> None:
    """Also of a tree that has ended, which is when they are most wanted."""
    tree = None
    try:
        about = (tree := find_server(name, environ)).describe()
    except ServerNotRunning:
        if not (path := _old_log(name, ServerRegistry.open(environ))):
            raise
    else:
        if about.log is None:
            raise ConfigError(
                f"{about.name} logs to where it was started. --dyn-detach keeps a log."
            )
        path = Path(about.log)
    with suppress(BrokenPipeError, KeyboardInterrupt), path.open("rb") as log:
        while True:
            goes_on = follow and tree in list_running_servers(environ)
            while data := log.read(2**16):
                os.write(sys.stdout.fileno(), data)
            if not goes_on:
                return
            time.sleep(_POLL_S)


def _old_log(name: str | None, registry: ServerRegistry) -> Path | None:
    found = [path for path in registry.folder.glob("*.log") if name in (None, path.stem)]
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


def _show(about: ServerInfo, found: ServerStatus | None, *, as_json: bool) -> None:
    """Without a frontend's status, as for `dyn worker`, it shows the launcher's own view."""
    workers = found.workers if found else list(map(_as_status, about.workers))
    if as_json:
        whole = about.facts() | {"workers": workers} | (asdict(found) if found else {})
        return write_line(sys.stdout, msgspec.json.encode(whole).decode())
    shows_pools = len({worker.pool for worker in workers}) > 1
    rows = [_row(worker, shows_pool=shows_pools) for worker in workers]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    head = f"{about.name}: {about.state} at {about.url}, pid {about.pid}"
    return write_line(sys.stdout, "\n".join([head, *lines]))


def _row(worker: WorkerStatus, *, shows_pool: bool) -> list[str]:
    backend = worker.engine["backend"] if worker.engine else "-"
    row = [worker.id, worker.state, backend, f"{worker.restarts} restarts", worker.model]
    return [*row, worker.pool] if shows_pool else row


def _as_status(known: WorkerUpdate) -> WorkerStatus:
    return WorkerStatus(
        id=known.id,
        model=known.model,
        pool=known.pool,
        pid=None,
        state=_STATES.get(known.state, "dead"),
        restarts=known.restarts,
        engine={"backend": known.engine.backend} if known.engine else None,
        ranks=[],
    )
