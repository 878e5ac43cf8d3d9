"""Starting, supervising and stopping a server's frontend processes."""

import secrets
import socket
from typing import NoReturn

from dyn_cli.core.errors import DynError, LaunchError
from dyn_cli.core.tasks import task_group, wait_all, wait_first
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.ipc.control import FrontendAdded, StartAccepting, StartupPhase
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.local import LocalDirectory
from dyn_cli.launcher.frontend_demand import wait_for_demand
from dyn_cli.launcher.response_store import ResponseStore, serve_response_store
from dyn_cli.launcher.supervisor import EXIT_TIMEOUT_S, supervise
from dyn_cli.process.child import ChildProcess, drain_children

_ONLY_FRONTEND = "frontend"
_MAX_AUTOMATIC = 8  # each one takes over 100 MiB, and has its own budget for requests


class FrontendGroup:
    """All frontends of a server, which accept connections from one shared listening socket.

    The launcher keeps that socket open, so new connections wait there while a frontend restarts.
    """

    def __init__(self, context: LaunchContext, listener: socket.socket) -> None:
        self.directory = LocalDirectory(context)
        self.is_accepting = False
        count = context.settings.frontends
        names = [f"frontend-{n}" for n in range(count)] if count > 1 else [_ONLY_FRONTEND]
        self._context = context
        self.addresses = list(map(self._get_address, names))
        """The paths of the sockets at which the frontends report their status."""
        self._listener = listener
        self._trace_salt = secrets.token_hex(16)
        self._replicas = [FrontendReplica(name, context, self) for name in names]

    async def start(self) -> None:
        """Start the frontends. They accept no connection until `start_accepting` is called."""
        self._context.console.show_phase("frontend", StartupPhase("starting"))
        context, api = self._context, self._context.settings.api
        store = ResponseStore(api.response_store_size, api.response_store_ttl_s)
        context.tasks.start(serve_response_store(store, str(context.run_dir.store_socket)))
        await wait_all(*(replica.start() for replica in self._replicas))

    def start_accepting(self) -> None:
        """Let the running frontends, and any that restart later, accept connections."""
        self.is_accepting = True
        for frontend in self.directory.frontends:
            frontend.child.send(StartAccepting())

    async def raise_on_exit(self) -> NoReturn:
        """Raise once a frontend exits or freezes. This is for start-up, when none is restarted."""
        children = [replica.child for replica in self._replicas]
        timeout_s = self._context.settings.fault_tolerance.stall_timeout_s
        await wait_first(
            *(child.wait() for child in children),
            *(child.kill_when_frozen(timeout_s) for child in children),
        )
        raise next(child for child in children if child.status is not None).build_error()

    async def supervise(self) -> None:
        """Restart and add frontends as needed. Raise `LaunchError` once all of them are parked."""
        async with task_group() as tasks:
            for replica in self._replicas:
                tasks.create_task(self._supervise(replica))
            settings, cores = self._context.settings, self._context.machine.cores
            while settings.adds_frontends and len(self._replicas) < min(len(cores), _MAX_AUTOMATIC):
                await wait_for_demand(lambda: [each.child.pid for each in self._replicas], cores)
                added = await self._try_to_add()
                if added is None:
                    break
                tasks.create_task(self._supervise(added))

    async def drain(self, timeout_s: float | None = None) -> None:
        """Let the frontends finish their requests and exit, by default within the drain timeout."""
        if timeout_s is None:
            timeout_s = self._context.settings.fault_tolerance.drain_timeout_s + EXIT_TIMEOUT_S
        await drain_children([frontend.child for frontend in self.directory.frontends], timeout_s)

    def build_job(self, name: str) -> FrontendJob:
        settings, address = self._context.settings, self._get_address(name)
        return FrontendJob(
            listener_fd=self._listener.fileno(),
            address=address,
            siblings=[other for other in self.addresses if other != address],
            label="" if name == _ONLY_FRONTEND else name,
            response_store=str(self._context.run_dir.store_socket),
            http=settings.http,
            links=settings.links,
            api=settings.api,
            router=settings.router,
            tracing=settings.tracing,
            min_split_tokens=settings.min_split_tokens,
            autoscaling=settings.autoscaling,
            admin_socket=str(self._context.run_dir.admin_socket),
            trace_salt=self._trace_salt,
            token_cache_size=settings.token_cache_size,
            fault_tolerance=settings.fault_tolerance,
            limits=settings.limits,
        )

    def _get_address(self, name: str) -> str:
        return str(self._context.run_dir.path / name)

    async def _supervise(self, replica: "FrontendReplica") -> None:
        def on_exit(parked_cause: str | None) -> None:
            replica.is_parked = bool(parked_cause)
            if all(other.is_parked for other in self._replicas):
                raise LaunchError(f"No frontend is left: {parked_cause}")

        context = self._context
        await supervise(replica, context.settings.fault_tolerance, context.console, on_exit)

    async def _try_to_add(self) -> "FrontendReplica | None":
        """Start one more frontend and return it, or log why it cannot start."""
        console = self._context.console
        replica = FrontendReplica(f"frontend-{len(self._replicas)}", self._context, self)
        console.info(
            f"Adding {replica.name}, because the frontends are busy and a core is free. To keep "
            "a set number, start dyn with --dyn-frontends."
        )
        try:
            await replica.start()
        except (DynError, OSError) as error:
            console.warning(f"No more frontends are added, because one failed to start: {error}")
            return None
        address = self._get_address(replica.name)
        self.addresses.append(address)
        for other in self._replicas:
            other.child.send(FrontendAdded(address))
        self._replicas.append(replica)
        return replica


class FrontendReplica:
    """One frontend through all of its restarts."""

    child: ChildProcess

    def __init__(self, name: str, context: LaunchContext, group: FrontendGroup) -> None:
        self.name = name
        self.is_parked = False
        self._processes = context.processes
        self._group = group

    async def start(self) -> None:
        """Start a new process, and wait until it has loaded every registered model."""
        job = self._group.build_job(self.name)
        self.child = child = await self._processes.spawn(
            self.name, "dyn_cli.frontend", job, fds=[job.listener_fd]
        )
        loads = self._group.directory.add_frontend(child)
        if self._group.is_accepting:
            child.send(StartAccepting())
        await wait_first(
            wait_all(*loads), child.kill_when_frozen(job.fault_tolerance.stall_timeout_s)
        )
        failure = next(
            filter(None, (load.result() for load in loads if not load.cancelled())), None
        )
        if failure:
            await child.kill_with_reason(
                f"cannot load its preprocessor: {failure.message.rstrip('.')}"
            )
            raise child.build_error()
        self.is_parked = False
