"""`dyn serve`, `run`, `frontend` and `worker`, from the command line to the exit status.

This module picks the kind of server and the executor, from the command and from `--dyn-ray`. The
rest of the launcher works through the `ManagedServer` and `Executor` protocols.
"""

import asyncio
import dataclasses
import json
import os
import secrets
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, aclosing, asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from dyn_cli import __version__
from dyn_cli.config.cluster import ServerRole
from dyn_cli.config.engine_aliases import VLLM_API_KEY
from dyn_cli.config.nodes import NodeSettings
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.config.settings import ServerSettings
from dyn_cli.config.sources import DEFAULT_ORIGIN
from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.core.tasks import TaskSet, run_in_thread, wait_first
from dyn_cli.ipc.admin import ServerInfo
from dyn_cli.ipc.transport import join_host_and_port, load_frontend_tls
from dyn_cli.launcher.admin.client_environment import build_client_environment, list_context_lengths
from dyn_cli.launcher.admin.detach import detach
from dyn_cli.launcher.admin.exec_command import run_exec_command
from dyn_cli.launcher.admin.registry import ServerRegistry
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.admin.server import AdminServer
from dyn_cli.launcher.admin.upkeep import maintain_files
from dyn_cli.launcher.console.example import format_example
from dyn_cli.launcher.console.output import unblock_standard_streams
from dyn_cli.launcher.console.plain import Console, open_console, write_line
from dyn_cli.launcher.context import LaunchContext, open_launch_context
from dyn_cli.launcher.devices.machine import inspect_machine
from dyn_cli.launcher.executors.base import Executor
from dyn_cli.launcher.executors.local import LocalExecutor
from dyn_cli.launcher.executors.ray.executor import RayExecutor
from dyn_cli.launcher.frontend_group import FrontendGroup
from dyn_cli.launcher.listener import build_default_name, build_url, is_local, listen
from dyn_cli.launcher.nodes.leader import LeaderExecutor
from dyn_cli.launcher.planning.dry_run import format_dry_run
from dyn_cli.launcher.planning.pools import PoolPlan, plan_pools
from dyn_cli.launcher.servers.base import ManagedServer
from dyn_cli.launcher.servers.follower import FollowerServer
from dyn_cli.launcher.servers.standalone import StandaloneServer
from dyn_cli.launcher.supervisor import EXIT_TIMEOUT_S
from dyn_cli.launcher.systemd import SystemdNotifier, remove_systemd_variables
from dyn_cli.process.orphans import reap_orphans_forever


def launch(
    args: Sequence[str],
    environ: Mapping[str, str],
    role: ServerRole = "serve",
    exec_command: str | None = None,
) -> int:
    """Run a server until it is asked to stop or `exec_command` ends, and return the exit status.

    A failure raises `DynError`, except with a JSON log, where it becomes the last log entry.
    """
    # As an environment variable, the free port overrides a config file that is meant for serving.
    defaults = {"DYN_HTTP_PORT": "0"} if exec_command else {}
    read_settings = partial(resolve_settings, args, defaults | dict(environ), role)
    settings = read_settings()
    _check_options(settings, exec_command)
    try:
        return _launch(settings, read_settings, environ, exec_command)
    except DynError as error:
        if settings.log_format == "text":
            raise
        open_console(environ, settings.log_format, settings.log_level).error(str(error))
        return error.exit_status


def _launch(
    settings: ServerSettings,
    read_settings: Callable[[], ServerSettings],
    environ: Mapping[str, str],
    exec_command: str | None,
) -> int:
    """Acquire the sockets, files and name, detach if asked to, and then start the event loop."""
    console, machine = (
        open_console(environ, settings.log_format, settings.log_level),
        inspect_machine(environ),
    )
    pools = plan_pools(settings, machine, environ)
    if settings.dry_run:
        _log_notices(console, pools)
        write_line(sys.stdout, format_dry_run(settings, pools))
        return 0
    settings = resolve_link_settings(settings)
    with ExitStack() as stack:
        if settings.is_follower:
            nodes, listener, exec_command = settings.pools[0].nodes, None, None
            url = settings.resolved["dyn-discovery"].value or f"tcp://{_get_leader_address(nodes)}"
            default_name = f"node-{nodes.rank}"
        elif settings.role == "worker":
            listener, url, default_name = None, settings.resolved["dyn-discovery"].value, "worker"
        else:
            listener = stack.enter_context(listen(settings.http))
            url, default_name = build_url(listener, settings.http), build_default_name(listener)
        run_dir = stack.enter_context(open_run_dir(settings.ready_file))
        admin_listener = stack.enter_context(
            socket.create_server(str(run_dir.admin_socket), family=socket.AF_UNIX)
        )
        registry = ServerRegistry.open(environ)
        name = stack.enter_context(
            registry.register(settings.name, default_name, run_dir.admin_socket)
        )
        log_path, report_ready = None, None
        if settings.detach:
            log_path = registry.get_log_path(name)
            report_ready = detach(log_path, settings.log_max_size)
            console = open_console(
                environ, settings.log_format, settings.log_level
            )  # stderr is now the log file
        stack.enter_context(unblock_standard_streams(console.describe_dropped))
        stack.callback(console.end_startup)

        models = ", ".join(dict.fromkeys(pool.model for pool in settings.pools))
        console.info(f"dyn {__version__}: serving {models or 'the workers in etcd'}")
        _log_notices(console, pools)
        if listener:
            _log_access_notices(console, settings, listener)
        info = ServerInfo(
            name=name,
            pid=os.getpid(),
            url=url,
            state="starting",
            log=str(log_path) if log_path else None,
            frontends=[],
            api_key=next(iter(settings.http.api_keys), None),
            version=__version__,
        )
        systemd = SystemdNotifier(environ, console.warning)
        environ = remove_systemd_variables(environ)
        open_context = partial(open_launch_context, settings, environ, machine, console, run_dir)
        launcher = Launcher(info, registry, read_settings, exec_command, report_ready, systemd)
        server = _compose_server(settings, open_context, pools, listener)
        exit_status = asyncio.run(launcher.run(server, listener, admin_listener))
        console.info("Stopped.")
        return exit_status


def create_executor(context: LaunchContext, pools: Sequence[PoolPlan] = ()) -> Executor:
    """Return the executor that the settings ask for. Without `pools`, it starts no workers."""
    cluster = context.settings.cluster
    if cluster and cluster.ray:
        return RayExecutor(context, cluster.ray, cluster.placement_timeout_s)
    if pools and pools[0].settings.nodes.count > 1:
        return LeaderExecutor(context, pools[0])
    return LocalExecutor(context)


def _get_leader_address(nodes: NodeSettings) -> str:
    return join_host_and_port(nodes.leader_host or "", nodes.leader_port)


@asynccontextmanager
async def _compose_server(
    settings: ServerSettings,
    open_context: Callable[[], AbstractAsyncContextManager[LaunchContext]],
    pools: Sequence[PoolPlan],
    listener: socket.socket | None,
) -> AsyncIterator[tuple[LaunchContext, ManagedServer]]:
    """Yield the command's kind of server, with its executor and discovery."""
    etcd_settings = settings.cluster.etcd if settings.cluster else None
    if settings.is_follower and pools[0].settings.nodes.leader_host:
        leaders = [_get_leader_address(pools[0].settings.nodes)]
        async with open_context() as context:
            yield context, FollowerServer(context, pools[0], lambda: leaders)
        return
    if etcd_settings is None:
        assert listener
        async with open_context() as context:
            frontends, executor = FrontendGroup(context, listener), create_executor(context, pools)
            yield context, StandaloneServer(context, frontends, executor, pools)
        return

    # These import httpx, which would slow down every launch.
    from dyn_cli.etcd.client import EtcdClient
    from dyn_cli.launcher.servers.clustered import (
        FrontendOnlyServer,
        WorkerOnlyServer,
        watch_leaders,
    )

    # The client outlives the context's tasks, one of which revokes the etcd lease as it ends.
    async with aclosing(EtcdClient(etcd_settings)) as etcd, open_context() as context:
        if listener:
            yield context, FrontendOnlyServer(context, FrontendGroup(context, listener), etcd)
        elif settings.is_follower:
            yield context, FollowerServer(context, pools[0], watch_leaders(context, etcd, pools[0]))
        else:
            yield context, WorkerOnlyServer(context, create_executor(context, pools), etcd, pools)


def resolve_link_settings(settings: ServerSettings) -> ServerSettings:
    """Check and complete the settings for links between hosts, before any process starts."""
    cluster = settings.cluster
    if cluster is None:
        return settings
    links = cluster.links
    load_frontend_tls(links)
    if cluster.ray:
        # Ray may carry the secret: whoever can talk to Ray can already run any code there.
        links = replace(links, secret=links.secret or secrets.token_hex(32))
    elif cluster.etcd and settings.role == "worker" and not settings.is_follower:
        from dyn_cli.launcher.servers.clustered import resolve_worker_links

        links = resolve_worker_links(links, cluster.etcd.endpoints[0])
    return dataclasses.replace(settings, cluster=dataclasses.replace(cluster, links=links))


class Launcher:
    """The life cycle of a server: start it, report readiness, supervise it, and drain it."""

    def __init__(
        self,
        info: ServerInfo,
        registry: ServerRegistry,
        read_settings: Callable[[], ServerSettings],
        exec_command: str | None,
        report_ready: Callable[[str], None] | None,
        systemd: SystemdNotifier,
    ) -> None:
        """`report_ready` is given after `--dyn-detach`, and reaches the process that waits."""
        self._info = info
        self._registry = registry
        self._read_settings = read_settings
        self._exec_command = exec_command
        self._report_ready = report_ready
        self._systemd = systemd
        self._stop_requests = asyncio.Semaphore(0)
        """The first request starts a drain, and the second cuts it short."""
        self._exit_status = 0

    async def run(
        self,
        composition: AbstractAsyncContextManager[tuple[LaunchContext, ManagedServer]],
        listener: socket.socket | None,
        admin_listener: socket.socket,
    ) -> int:
        """Run the server until it has stopped, and return the exit status."""
        self._install_signal_handlers()
        self._systemd.report_status("Starting")
        async with composition as (context, server):
            console, info = context.console, self._info
            admin = AdminServer(server, info, console, self._read_settings, self._request_stop)
            async with admin.serve(admin_listener), TaskSet() as tasks:
                tasks.start(maintain_files(context.run_dir, self._registry, info.name, console))
                tasks.start(self._systemd.feed_watchdog())
                if os.getpid() == 1:
                    tasks.start(reap_orphans_forever())
                try:
                    serving = self._serve(context, server, admin)
                    await wait_first(serving, self._stop_requests.acquire())
                finally:
                    await admin.mark_stopping()
                console.end_startup()
                tasks.start(run_in_thread(context.run_dir.remove_ready_file))
                if listener:
                    listener.close()  # once the frontends have exited too, connections are refused
                timeout_s = context.settings.fault_tolerance.drain_timeout_s
                # After the drain, the frontends and then the workers each get time to exit.
                self._systemd.report_stopping(timeout_s + 2 * EXIT_TIMEOUT_S)
                console.info(
                    f"Stopping. Open requests have {timeout_s:g} s to finish. To stop now, press "
                    "Ctrl-C or run `dyn stop --force`."
                )
                await wait_first(server.drain(), self._stop_requests.acquire())
        return self._exit_status

    async def _serve(
        self, context: LaunchContext, server: ManagedServer, admin: AdminServer
    ) -> None:
        await server.start()
        context.console.end_startup()
        admin.mark_ready()
        await self._announce_ready(context, server, admin.info)
        if self._exec_command:
            env = await run_in_thread(
                build_client_environment,
                context.environ,
                self._info,
                list_context_lengths(server.directory),
                context.run_dir.path,
                context.console.info,
            )
            await wait_first(server.supervise(), self._run_command(self._exec_command, env))
        else:
            await server.supervise()

    async def _run_command(self, command: str, env: Mapping[str, str]) -> None:
        status = await run_exec_command(command, env)
        self._exit_status = self._exit_status or status

    async def _announce_ready(
        self, context: LaunchContext, server: ManagedServer, info: ServerInfo
    ) -> None:
        settings = context.settings
        cards = [model.card for model in server.directory.models.values()]
        serving = f"Serving {', '.join(c.name for c in cards) or 'no model yet'} at {info.url}"
        is_scripted = self._exec_command or self._report_ready or settings.log_format != "text"
        if settings.is_follower:
            serving = f"Ready to follow the leader at {info.url}"
        if isinstance(server, StandaloneServer) and not is_scripted:
            write_line(sys.stdout, f"\n{serving}\nTry it:\n{format_example(info, cards[0])}\n")
        else:
            context.console.info(serving)
        await run_in_thread(context.run_dir.write_ready_file, info.url)
        self._systemd.report_ready(serving)
        if self._report_ready:
            self._report_ready(json.dumps(info.summarize()) if settings.json else info.url)

    def _install_signal_handlers(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._request_stop, number)

    def _request_stop(self, signal_number: int = signal.SIGTERM) -> None:
        if self._exec_command:  # a command that was cut short must not look like a success
            self._exit_status = self._exit_status or 128 + signal_number
        self._stop_requests.release()


def _check_options(settings: ServerSettings, exec_command: str | None) -> None:
    """Reject options that make no sense for this way of launching."""
    if settings.json and not (settings.dry_run or settings.detach):
        raise ConfigError("--json works only with --dry-run or --dyn-detach.")
    trace = settings.api.record_trace
    if trace and not settings.dry_run:
        try:
            Path(trace).open("ab").close()
        except OSError as error:
            raise ConfigError(
                f"--dyn-record-trace: cannot write {trace}: {error.strerror}."
            ) from error
    if exec_command and settings.http.uds:
        raise ConfigError(
            f"{settings.resolved['uds'].origin}: dyn run cannot use --uds, because its command "
            "needs an HTTP URL. Remove the option."
        )
    if exec_command and settings.detach:
        origin = settings.resolved["dyn-detach"].origin
        raise ConfigError(f"{origin}: dyn run cannot detach. Pass --no-dyn-detach.")


def _log_notices(console: Console, pools: Sequence[PoolPlan]) -> None:
    for notice in dict.fromkeys(notice for pool in pools for notice in pool.notices):
        console.info(notice)


def _log_access_notices(
    console: Console, settings: ServerSettings, listener: socket.socket
) -> None:
    resolved = settings.resolved
    if resolved["api-key"].origin == VLLM_API_KEY:
        console.info(f"Requests must carry the API key from {VLLM_API_KEY}.")
    if not (is_local(listener) or settings.http.api_keys):
        console.warning("Anyone who can reach this port can use the server. Consider --api-key.")
    has_address = any(resolved[name].origin != DEFAULT_ORIGIN for name in ("host", "port"))
    if settings.http.uds and has_address:
        console.info("--host and --port have no effect, because --uds is set.")
