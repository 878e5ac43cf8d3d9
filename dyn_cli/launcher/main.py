"""`dyn serve` and `dyn run`, from arguments to exit."""

import asyncio
import json
import os
import shlex
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, aclosing, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dyn_cli import __version__
from dyn_cli.config.cluster import ServerRole
from dyn_cli.config.engine_aliases import VLLM_API_KEY
from dyn_cli.config.http import UNIX_SCHEME
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.config.settings import DEFAULT, ServerSettings
from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.tasks import TaskSet, wait_first
from dyn_cli.ipc.admin import ServerInfo
from dyn_cli.launcher.admin.detach import detach
from dyn_cli.launcher.admin.exec_command import run_guest
from dyn_cli.launcher.admin.registry import ServerRegistry
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.admin.server import AdminServer, AnyTree
from dyn_cli.launcher.console.plain import open_console, write_line
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.deployment import Deployment
from dyn_cli.launcher.devices.machine import inspect_machine
from dyn_cli.launcher.discovery.link_settings import resolve_link_settings
from dyn_cli.launcher.frontend_group import FrontendGroup
from dyn_cli.launcher.listener import default_name, is_local, listen, url_of
from dyn_cli.launcher.planning.dry_run import describe
from dyn_cli.launcher.planning.pools import PoolPlan, plan_pools
from dyn_cli.launcher.process_manager import ProcessManager, open_process_manager
from dyn_cli.launcher.worker_group import Site

if TYPE_CHECKING:
    from dyn_cli.etcd.client import EtcdClient


class Launcher:
    def __init__(
        self,
        settings: ServerSettings,
        read_settings: Callable[[], ServerSettings],
        around: LaunchContext,
        about: ServerInfo,
        guest: str | None,
        report: Callable[[str], None] | None,
    ) -> None:
        """`guest` is the command of `dyn run`, and `report` reaches the one that detached."""
        self._settings = settings
        self._read_settings = read_settings
        self._around = around
        self._console = around.console
        self._about = about
        self._guest = guest
        self._report = report
        self._stops = asyncio.Semaphore(0)
        self._status = 0

    async def run(
        self, pools: Sequence[PoolPlan], listener: socket.socket | None, orders: socket.socket
    ) -> int:
        self._take_signals()
        settings, around, console = self._settings, self._around, self._console
        async with (
            self._etcd() as etcd,
            open_process_manager(around.files, console, around.environ) as children,
            TaskSet() as tasks,
        ):
            frontends = (
                FrontendGroup(settings, listener, around, children, tasks) if listener else None
            )
            tree = self._tree(frontends, etcd, children, tasks)
            about = replace(self._about, frontends=frontends.addresses if frontends else [])
            desk = AdminServer(tree, about, console, self._read_settings, self._stop)
            async with desk.open(orders):
                try:
                    await wait_first(self._serve(tree, pools, desk), self._stops.acquire())
                finally:
                    await desk.close_for_changes()
                console.end_startup()
                around.files.retract()
                if listener:
                    listener.close()  # once the frontends have gone too, connections are refused
                grace_s = settings.fault_tolerance.drain_timeout_s
                console.say(f"Stopping. Open requests get {grace_s:g} s; Ctrl-C again stops now.")
                await wait_first(tree.drain(), self._stops.acquire())
        console.say("Stopped.")
        return self._status

    def _etcd(self) -> "AbstractAsyncContextManager[EtcdClient | None]":
        if not ((cluster := self._settings.cluster) and cluster.etcd):
            return nullcontext()
        from dyn_cli.etcd.client import EtcdClient  # httpx would slow every launch down

        return aclosing(EtcdClient(cluster.etcd))

    def _tree(
        self,
        frontends: FrontendGroup | None,
        etcd: "EtcdClient | None",
        children: ProcessManager,
        tasks: TaskSet,
    ) -> AnyTree:
        settings, around, say = self._settings, self._around, self._console.say
        if etcd is None:
            assert frontends
            return Deployment(Site(settings, frontends, children, around), tasks)
        from dyn_cli.etcd.registrations import RegistrationPublisher, RegistrationWatcher
        from dyn_cli.launcher.discovery.publisher import EtcdPublisher
        from dyn_cli.launcher.discovery.watcher import EtcdWatcher

        if frontends:
            return EtcdWatcher(settings, frontends, RegistrationWatcher(etcd, say), around, tasks)
        return Deployment(
            Site(
                settings, EtcdPublisher(RegistrationPublisher(etcd, say), tasks), children, around
            ),
            tasks,
        )

    async def _serve(self, tree: AnyTree, pools: Sequence[PoolPlan], desk: AdminServer) -> None:
        await tree.start(pools)
        self._console.end_startup()
        desk.about = replace(desk.about, state="ready")
        self._announce(desk.about, tree.cards)
        await (wait_first(tree.heal(), self._host(self._guest)) if self._guest else tree.heal())

    async def _host(self, guest: str) -> None:
        status = await run_guest(guest, self._about, self._around.environ)
        self._status = self._status or status

    def _announce(self, about: ServerInfo, cards: Sequence[ModelCard]) -> None:
        settings = self._settings
        serving = (
            f"Serving {', '.join(card.name for card in cards) or 'no model yet'} at {about.url}"
        )
        if self._guest or self._report or settings.log_format != "text" or settings.role != "serve":
            self._console.say(serving)
        else:
            write_line(sys.stdout, f"\n{serving}\nTry it:\n{_example(about, cards[0])}\n")
        self._around.files.announce(about.url)
        if self._report:
            self._report(json.dumps(about.facts()) if settings.json else about.url)

    def _take_signals(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)

    def _stop(self, number: int = signal.SIGTERM) -> None:
        if self._guest:  # a script must not take a command that was cut short for a success
            self._status = self._status or 128 + number
        self._stops.release()


def _example(about: ServerInfo, card: ModelCard) -> str:
    route, body = (
        ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]})
        if card.chat_templates
        else ("completions", {"prompt": "Once upon a time"})
    )
    key = ' -H "Authorization: Bearer YOUR_KEY"' if about.api_key else ""
    target = about.url
    if target.startswith(UNIX_SCHEME):
        target = f"--unix-socket {shlex.quote(target.removeprefix(UNIX_SCHEME))} http://localhost"
    return f"  curl {target}/v1/{route}{key} \\\n    -d {shlex.quote(json.dumps(body))}"


def launch(
    args: Sequence[str],
    environ: Mapping[str, str],
    role: ServerRole = "serve",
    guest: str | None = None,
) -> int:
    """The exit status after a requested stop, or that of `guest`. Any other end raises."""
    own = {"DYN_HTTP_PORT": "0"} if guest else {}  # which beats a file that is also for serving
    read_settings = partial(resolve_settings, args, own | dict(environ), role)
    settings = read_settings()
    _check(settings, guest)
    try:
        return _launch(settings, read_settings, environ, guest)
    except DynError as error:
        if settings.log_format == "text":
            raise
        open_console(environ, settings.log_format).say(f"Error: {error}")
        return error.exit_status


def _check(settings: ServerSettings, guest: str | None) -> None:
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
    settings: ServerSettings,
    read_settings: Callable[[], ServerSettings],
    environ: Mapping[str, str],
    guest: str | None,
) -> int:
    console = open_console(environ, settings.log_format)
    machine = inspect_machine(environ)
    pools = plan_pools(settings, machine, environ)
    notices = dict.fromkeys(notice for pool in pools for notice in pool.notices)
    if settings.dry_run:
        for notice in notices:
            console.say(notice)
        write_line(sys.stdout, describe(settings, pools))
        return 0
    settings = resolve_link_settings(settings)
    with ExitStack() as stack:
        listener, url, label = None, "", "worker"
        if settings.role != "worker":
            listener = stack.enter_context(listen(settings.http))
            url, label = url_of(listener, settings.http), default_name(listener)
        files = stack.enter_context(open_run_dir(settings.ready_file))
        desk = stack.enter_context(socket.create_server(str(files.desk), family=socket.AF_UNIX))
        registry = ServerRegistry.open(environ)
        name = stack.enter_context(registry.claim(settings.name, label, files.desk))
        log, report = registry.log(name), None
        if settings.detach:
            report = detach(log)
            console = open_console(environ, settings.log_format)
        stack.callback(console.end_startup)
        models = ", ".join(dict.fromkeys(pool.model for pool in settings.pools))
        warnings = _access_warnings(settings, listener) if listener else []
        for text in (
            f"dyn {__version__}: serving {models or 'the workers in etcd'}",
            *notices,
            *warnings,
        ):
            console.say(text)
        about = ServerInfo(
            name=name,
            pid=os.getpid(),
            url=url or settings.resolved["dyn-discovery"].value,
            state="starting",
            log=str(log) if report else None,
            frontends=[],
            api_key=next(iter(settings.http.api_keys), None),
        )
        around = LaunchContext(files=files, console=console, machine=machine, environ=environ)
        life = Launcher(settings, read_settings, around, about, guest, report)
        return asyncio.run(life.run(pools, listener, desk))


def _access_warnings(settings: ServerSettings, listener: socket.socket) -> list[str]:
    warnings = []
    if settings.resolved["api-key"].origin == VLLM_API_KEY:
        warnings.append(f"Requests must carry the API key that {VLLM_API_KEY} holds.")
    if not (is_local(listener) or settings.http.api_keys):
        warnings.append("Warning: anyone who can reach this port can use it. Consider --api-key.")
    if settings.http.uds and {settings.resolved[n].origin for n in ("host", "port")} != {DEFAULT}:
        warnings.append("--host and --port have no effect, because --uds is set.")
    return warnings
