"""The server of a host whose `--node-rank` is above 0. It has no frontend and no link."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from dyn_cli.config.cluster import read_link_secret
from dyn_cli.core.errors import ConfigError, DynError, LaunchError, LinkError
from dyn_cli.core.nodes import EngineNode
from dyn_cli.core.revision import ModelRevision
from dyn_cli.core.tasks import run_in_thread, wait_first
from dyn_cli.ipc.admin import ServerHealth
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import WorkerListening
from dyn_cli.ipc.handshake import TIMEOUT_S, authenticate_to_server
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.local import LocalDirectory
from dyn_cli.launcher.executors.base import WorkerSlot
from dyn_cli.launcher.executors.local import LocalExecutor
from dyn_cli.launcher.nodes.fingerprint import fingerprint_model
from dyn_cli.launcher.nodes.protocol import (
    FollowerFailed,
    JoinEngine,
    JoinRejected,
    LauncherStopping,
    StartEngine,
    ToFollower,
    ToLeader,
    describe_shared_settings,
    detect_lost_host,
)
from dyn_cli.launcher.planning.pools import PoolPlan
from dyn_cli.launcher.planning.preflight import Preflight
from dyn_cli.launcher.supervisor import EXIT_TIMEOUT_S
from dyn_cli.launcher.worker_job import build_worker_job
from dyn_cli.process.child import ChildExited, get_cause

_RETRY_S = 0.25
_LeaderChannel = MessageChannel[ToFollower, ToLeader]


class FollowerServer:
    """A `ManagedServer` that runs its part of an engine whenever the leader starts that engine."""

    deployment = None
    _slot: WorkerSlot
    _join: JoinEngine

    def __init__(
        self, context: LaunchContext, plan: PoolPlan, list_leaders: Callable[[], Sequence[str]]
    ) -> None:
        """`list_leaders` returns the `HOST:PORT` of each leader that may want this follower."""
        self.directory = LocalDirectory(context)
        self.frontend_addresses: list[str] = []
        self._context = context
        self._plan = plan
        self._nodes = plan.settings.nodes
        self._name = f"node-{self._nodes.rank}"
        self._list_leaders = list_leaders
        self._secret = read_link_secret(context.settings.resolved)
        self._executor = LocalExecutor(context)
        self._leader: _LeaderChannel | None = None
        """The connection to the leader, while the engine runs."""
        self._following: asyncio.Task[DynError | None] | None = None
        self._is_stopping = False
        self._notices: set[str] = set()

    @property
    def health(self) -> ServerHealth:
        return "ready" if self._leader else "waiting"

    async def start(self) -> None:
        """Check the flags and get the weights. The leader need not be up yet."""
        (pool,) = await Preflight(self._context, self._executor).check(
            [self._plan], starts_early=True
        )
        self._executor.check_capacity({pool: 1})
        await self._executor.fetch_weights(pool)
        self._slot = self._executor.reserve(pool, {pool: 1}, None)
        model_files = await run_in_thread(fingerprint_model, pool)
        self._join = JoinEngine(self._nodes.rank, describe_shared_settings(self._plan), model_files)

    async def supervise(self) -> None:
        """Follow the leader until it stops. The task is shielded, since a drain still needs it."""
        self._following = self._context.tasks.start(self._follow_until_stopped())
        error = await asyncio.shield(self._following)
        if error:
            raise error

    async def drain(self) -> None:
        self._is_stopping = True
        if self._leader and self._following:
            self._leader.send(LauncherStopping())
            timeout_s = self._context.settings.fault_tolerance.drain_timeout_s + EXIT_TIMEOUT_S
            await asyncio.wait([self._following], timeout=timeout_s)

    async def _follow_until_stopped(self) -> DynError | None:
        timeout_s = self._context.settings.fault_tolerance.startup_timeout_s
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        try:
            while not self._is_stopping:
                for address in self._list_leaders():
                    if not self._is_stopping and await self._try_to_follow(address):
                        deadline = loop.time() + timeout_s
                if loop.time() > deadline:
                    return LaunchError(
                        f"No leader has taken this host for {timeout_s:g} s. Start dyn with "
                        "--node-rank 0 and the same flags, or raise --dyn-startup-timeout."
                    )
                await asyncio.sleep(_RETRY_S)
        except ConfigError as error:
            return error
        return None

    async def _try_to_follow(self, address: str) -> bool:
        """Join one leader for one start of its engine, and return whether that has happened."""
        url = urlsplit(f"//{address}")
        try:
            async with asyncio.timeout(TIMEOUT_S):
                reader, writer = await asyncio.open_connection(url.hostname, url.port)
        except OSError:
            self._log_once(f"Waiting for the leader at {address}.")
            return False
        leader: _LeaderChannel = MessageChannel(reader, writer, ToFollower)
        try:
            await asyncio.wait_for(authenticate_to_server(reader, writer, self._secret), TIMEOUT_S)
            detect_lost_host(writer, self._context.settings.fault_tolerance.stall_timeout_s)
            leader.send(self._join)
            match await leader.receive():
                case JoinRejected(reason, is_final):
                    message = f"The leader at {address} does not take this host: {reason}."
                    if is_final and self._nodes.leader_host:
                        raise ConfigError(f"{message} Use the same model and flags on every host.")
                    self._log_once(message)
                case LauncherStopping():
                    self._is_stopping = True
                case StartEngine(port):
                    self._context.console.info(f"Joined the leader at {address}.")
                    await self._run_engine(leader, self._describe_node(writer, port))
                    return True
        except (LinkError, OSError) as error:
            self._log_once(f"Cannot join the leader at {address}: {error or 'it does not reply'}.")
        finally:
            await leader.close()
        return False

    def _describe_node(self, writer: asyncio.StreamWriter, port: int) -> EngineNode:
        return EngineNode(
            num_nodes=self._nodes.count,
            rank=self._nodes.rank,
            leader_host=writer.get_extra_info("peername")[0],
            leader_port=port,
            own_host=writer.get_extra_info("sockname")[0],
        )

    async def _run_engine(self, leader: _LeaderChannel, node: EngineNode) -> None:
        """Run this host's part of the engine until it fails, or the leader ends the connection."""
        context, self._leader = self._context, leader
        self._notices.clear()
        try:
            await wait_first(self._run_process(node), self._wait_for_leader(leader))
        except DynError as error:
            cause = get_cause(error)
            leader.send(FollowerFailed(cause))
            if not self._is_stopping:
                context.console.warning(f"{cause} Waiting for the leader to start again.")
        finally:
            self._leader = None
            await context.processes.kill(self._name)

    async def _run_process(self, node: EngineNode) -> None:
        context, name = self._context, self._name
        await run_in_thread(context.run_dir.create_scratch_dir, name)
        job = replace(build_worker_job(name, self._slot, context, ModelRevision()), node=node)
        async with self._executor.start_worker(self._slot, job) as child:
            # A follower never listens, so this waits until it exits or is frozen.
            with suppress(ChildExited):
                timeout_s = context.settings.fault_tolerance.stall_timeout_s
                await child.expect_unless_stopped(WorkerListening, timeout_s)
        raise child.build_error()

    async def _wait_for_leader(self, leader: _LeaderChannel) -> None:
        with suppress(LinkError):
            while isinstance(await leader.receive(), LauncherStopping):
                self._is_stopping = True
        self._context.console.info("The leader's engine has ended.")

    def _log_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self._context.console.info(text)
