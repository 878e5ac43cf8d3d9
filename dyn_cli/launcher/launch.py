"""`dyn serve` and `dyn run`, from arguments to exit."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from dyn_cli import __version__
from dyn_cli.config.engine_spellings import VLLM_API_KEY
from dyn_cli.config.fleet import Role
from dyn_cli.config.resolution import resolve
from dyn_cli.config.settings import DEFAULT, Settings
from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.launcher.detaching import detach
from dyn_cli.launcher.display import open_display, write
from dyn_cli.launcher.dry_run import describe
from dyn_cli.launcher.life import Life
from dyn_cli.launcher.listener import default_name, is_local, listen, url_of
from dyn_cli.launcher.machine import inspect_machine
from dyn_cli.launcher.outreach import with_links
from dyn_cli.launcher.plan import plan
from dyn_cli.launcher.registry import Registry
from dyn_cli.launcher.run_files import run_files
from dyn_cli.launcher.surroundings import Surroundings
from dyn_cli.link.admin import Description


def launch(
    args: Sequence[str], environ: Mapping[str, str], role: Role = "serve", guest: str | None = None
) -> int:
    """The exit status after a requested stop, or that of `guest`. Any other end raises."""
    own = {"DYN_HTTP_PORT": "0"} if guest else {}  # which beats a file that is also for serving
    read_settings = partial(resolve, args, own | dict(environ), role)
    settings = read_settings()
    _check(settings, guest)
    try:
        return _launch(settings, read_settings, environ, guest)
    except DynError as error:
        if settings.log_format == "text":
            raise
        open_display(environ, settings.log_format).say(f"Error: {error}")
        return error.exit_status


def _check(settings: Settings, guest: str | None) -> None:
    if settings.json and not (settings.dry_run or settings.detach):
        raise ConfigError("--json works only with --dry-run or --dyn-detach.")
    if guest and settings.http.uds:
        raise ConfigError(
            f"{settings.resolved['uds'].origin}: dyn run cannot use --uds, because its command "
            "needs an HTTP URL. Remove the option."
        )
    if guest and settings.detach:
        origin = settings.resolved["dyn-detach"].origin
        raise ConfigError(f"{origin}: dyn run cannot detach. Pass --no-dyn-detach.")


def _launch(
    settings: Settings,
    read_settings: Callable[[], Settings],
    environ: Mapping[str, str],
    guest: str | None,
) -> int:
    display = open_display(environ, settings.log_format)
    machine = inspect_machine(environ)
    pools = plan(settings, machine, environ)
    notices = dict.fromkeys(notice for pool in pools for notice in pool.notices)
    if settings.dry_run:
        for notice in notices:
            display.say(notice)
        write(sys.stdout, describe(settings, pools))
        return 0
    settings = with_links(settings)
    with ExitStack() as stack:
        listener, url, label = None, "", "worker"
        if settings.role != "worker":
            listener = stack.enter_context(listen(settings.http))
            url, label = url_of(listener, settings.http), default_name(listener)
        files = stack.enter_context(run_files(settings.ready_file))
        desk = stack.enter_context(socket.create_server(str(files.desk), family=socket.AF_UNIX))
        registry = Registry.open(environ)
        name = stack.enter_context(registry.claim(settings.name, label, files.desk))
        log, report = registry.log(name), None
        if settings.detach:
            report = detach(log)
            display = open_display(environ, settings.log_format)
        stack.callback(display.settle)
        models = ", ".join(dict.fromkeys(pool.model for pool in settings.pools))
        warnings = _access_warnings(settings, listener) if listener else []
        for text in (
            f"dyn {__version__}: serving {models or 'the workers in etcd'}",
            *notices,
            *warnings,
        ):
            display.say(text)
        about = Description(
            name=name,
            pid=os.getpid(),
            url=url or settings.resolved["dyn-discovery"].value,
            state="starting",
            log=str(log) if report else None,
            frontends=[],
            api_key=next(iter(settings.http.api_keys), None),
        )
        around = Surroundings(files=files, display=display, machine=machine, environ=environ)
        life = Life(settings, read_settings, around, about, guest, report)
        return asyncio.run(life.run(pools, listener, desk))


def _access_warnings(settings: Settings, listener: socket.socket) -> list[str]:
    warnings = []
    if settings.resolved["api-key"].origin == VLLM_API_KEY:
        warnings.append(f"Requests must carry the API key that {VLLM_API_KEY} holds.")
    if not (is_local(listener) or settings.http.api_keys):
        warnings.append("Warning: anyone who can reach this port can use it. Consider --api-key.")
    if settings.http.uds and {settings.resolved[n].origin for n in ("host", "port")} != {DEFAULT}:
        warnings.append("--host and --port have no effect, because --uds is set.")
    return warnings
