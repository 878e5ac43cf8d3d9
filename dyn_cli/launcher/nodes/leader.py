"""The executor of a worker that leads an engine on several hosts."""

import asyncio
import ipaddress
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from dyn_cli.config.cluster import read_link_secret
from dyn_cli.core.errors import ConfigError, LaunchError, LinkError
from dyn_cli.core.nodes import RENDEZVOUS_PORTS, EngineNode
from dyn_cli.core.ports import find_free_ports
from dyn_cli.core.tasks import run_in_thread, wait_first
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import StartupPhase
from dyn_cli.ipc.handshake import TIMEOUT_S, authenticate_client
from dyn_cli.ipc.transport import join_host_and_port
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.executors.base import WorkerSlot
from dyn_cli.launcher.executors.local import LocalExecutor
from dyn_cli.launcher.nodes.fingerprint import find_different_file, fingerprint_model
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
from dyn_cli.launcher.planning.pools import DesiredReplicas, PoolPlan, PreparedPool
from dyn_cli.process.child import ChildProcess
from dyn_cli.process.managed import remove_control_characters
from dyn_cli.worker.jobs import WorkerJob

_MAX_MESSAGE_BYTES = 2**20


@dataclass(slots=True, eq=False)
class _JoinedFollower:
    """One follower's connection, which serves for one start of the engine."""

    rank: int
    channel: MessageChannel[ToLeader, ToFollower]
    leader_host: str
    """The address at which the follower has reached this host."""
    worker: ChildProcess | None = None
    """The leader's process, once the engine has started."""
    cause: str = "its host or its launcher is gone."
    is_gone: asyncio.Event = field(default_factory=asyncio.Event)


class LeaderExecutor(LocalExecutor):
    """Starts this machine's one worker together with its followers, and ends them together."""

    def __init__(self, context: LaunchContext, plan: PoolPlan) -> None:
        super().__init__(context)
        self._nodes = plan.settings.nodes
        self._shared_settings = describe_shared_settings(plan)
        self._secret = read_link_secret(context.settings.resolved)
        self._followers: dict[int, _JoinedFollower] = {}
        self._joined = asyncio.Condition()
        self._model_files: dict[str, str] = {}
        self._knows_model = asyncio.Event()

    async def check_host(self) -> None:
        """Begin to accept followers."""
        links, host = self._context.settings.links, self._choose_listening_host()
        try:
            server = await asyncio.start_server(self._accept, host, self._nodes.leader_port)
        except OSError as error:
            raise ConfigError(
                f"Cannot wait for followers on port {self._nodes.leader_port}: {error.strerror}. "
                "Pass another port to --master-port on every host."
            ) from error
        if host is None and not self._secret:
            self._console.warning(
                f"Any machine that reaches port {self._nodes.leader_port} can join this engine. "
                "To prevent that, set DYN_LINK_SECRET to the same value on every host."
            )
        if links and not self._nodes.leader_host:
            port = server.sockets[0].getsockname()[1]
            self._leader_address = join_host_and_port(links.public_host, port)
        self._context.tasks.start(server.serve_forever())

    def check_capacity(self, desired: DesiredReplicas) -> None:
        for pool in desired:
            is_changed = describe_shared_settings(pool.plan) != self._shared_settings
            if is_changed or pool.plan.settings.nodes != self._nodes or sum(desired.values()) > 1:
                raise ConfigError(
                    "With --nnodes, each dyn command runs one host of one worker, and the engine's "
                    "flags change only when all of them are restarted."
                )
        super().check_capacity(desired)

    def find_blocker(
        self, pool: PreparedPool, desired: DesiredReplicas, surplus: Sequence[WorkerSlot]
    ) -> WorkerSlot | None:
        """Stop the old worker first, because it has the followers."""
        return surplus[0]

    def has_room(self, pool: PreparedPool, current: DesiredReplicas) -> bool:
        return not self._slots

    @asynccontextmanager
    async def start_worker(self, slot: WorkerSlot, job: WorkerJob) -> AsyncIterator[ChildProcess]:
        self._model_files = await run_in_thread(fingerprint_model, slot.pool)
        self._knows_model.set()
        followers = await self._wait_for_followers(job.id)
        host, port = followers[0].leader_host, find_free_ports(RENDEZVOUS_PORTS)
        node = EngineNode(
            num_nodes=self._nodes.count, rank=0, leader_host=host, leader_port=port, own_host=host
        )
        async with super().start_worker(slot, replace(job, node=node)) as worker:
            for follower in followers:
                follower.worker = worker
                follower.channel.send(StartEngine(port))
            self._context.tasks.start(self._end_together(worker, followers))
            yield worker

    def begin_shutdown(self) -> None:
        for follower in self._followers.values():
            follower.channel.send(LauncherStopping())

    def _choose_listening_host(self) -> str | None:
        """Return None for all interfaces: a host's own name often resolves to loopback on it."""
        links, host = self._context.settings.links, self._nodes.leader_host
        if host is None:
            assert links
            return links.host
        with suppress(ValueError):
            return host if ipaddress.ip_address(host).is_loopback else None
        return host if host == "localhost" else None

    async def _wait_for_followers(self, name: str) -> list[_JoinedFollower]:
        def list_missing() -> list[str]:
            waiting = {rank for rank, follower in self._followers.items() if not follower.worker}
            return [str(rank) for rank in range(1, self._nodes.count) if rank not in waiting]

        timeout_s = self._context.settings.fault_tolerance.startup_timeout_s
        try:
            async with asyncio.timeout(timeout_s), self._joined:
                while missing := ", ".join(list_missing()):
                    phase = StartupPhase(f"waiting for the hosts with --node-rank {missing}")
                    self._console.show_phase(name, phase)
                    await self._joined.wait()
        except TimeoutError:
            raise LaunchError(
                f"No host with --node-rank {', '.join(list_missing())} has joined {name} within "
                f"{timeout_s:g} s. Start dyn there with the same flags, or raise "
                "--dyn-startup-timeout."
            ) from None
        return list(self._followers.values())

    async def _end_together(self, worker: ChildProcess, followers: list[_JoinedFollower]) -> None:
        """Kill the worker if a follower ends, since an idle engine may not notice that itself."""
        await wait_first(worker.wait(), *(follower.is_gone.wait() for follower in followers))
        if worker.status is None and not worker.is_draining:
            lost = next(follower for follower in followers if follower.is_gone.is_set())
            cause = lost.cause.rstrip(".")
            await worker.kill_with_reason(f"lost the host with --node-rank {lost.rank}: {cause}")
        await worker.wait()
        for follower in followers:
            await follower.channel.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._context.tasks.start(self._serve_follower(reader, writer))

    async def _serve_follower(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        channel: MessageChannel[ToLeader, ToFollower]
        channel = MessageChannel(reader, writer, ToLeader, _MAX_MESSAGE_BYTES)
        try:
            with suppress(LinkError, OSError):
                async with asyncio.timeout(TIMEOUT_S):
                    await authenticate_client(reader, writer, self._secret)
                    join = await channel.receive()
                if not isinstance(join, JoinEngine):
                    return
                await self._knows_model.wait()
                rejection = self._check_join(join)
                if rejection:
                    channel.send(rejection)
                    return
                detect_lost_host(writer, self._context.settings.fault_tolerance.stall_timeout_s)
                own_host = writer.get_extra_info("sockname")[0]
                await self._keep_follower(_JoinedFollower(join.rank, channel, own_host))
        finally:
            await channel.close()

    def _check_join(self, join: JoinEngine) -> JoinRejected | None:
        for name, ours in self._shared_settings.items():
            if join.settings.get(name) != ours:
                # The leader's value stays unsaid, as its flags may hold a secret.
                return JoinRejected(f"the two hosts differ in {name}", is_final=True)
        different = find_different_file(self._model_files, join.model_files)
        if different:
            return JoinRejected(f"the two hosts differ in the model's {different}", is_final=True)
        if join.rank in self._followers or join.rank not in range(1, self._nodes.count):
            return JoinRejected(f"it has a host with --node-rank {join.rank}", is_final=False)
        return None

    async def _keep_follower(self, follower: _JoinedFollower) -> None:
        self._followers[follower.rank] = follower
        try:
            async with self._joined:
                self._joined.notify_all()
            while isinstance(message := await follower.channel.receive(), LauncherStopping):
                if follower.worker:
                    follower.worker.drain()
            if isinstance(message, FollowerFailed):
                follower.cause = remove_control_characters(message.cause)
        finally:
            del self._followers[follower.rank]
            follower.is_gone.set()
