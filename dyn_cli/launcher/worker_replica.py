"""Starting and stopping one worker, and announcing each change of its state."""

import asyncio
import signal
import time
from contextlib import suppress

from msgspec.structs import replace

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.core.revision import ModelRevision
from dyn_cli.core.tasks import run_in_thread, wait_first
from dyn_cli.ipc.control import (
    ApplyRevision,
    Asleep,
    RevisionApplied,
    Sleep,
    StartupPhase,
    Wake,
    WorkerListening,
    WorkerUpdate,
)
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.base import WorkerDirectory
from dyn_cli.launcher.executors.base import Executor, WorkerSlot
from dyn_cli.launcher.supervisor import EXIT_TIMEOUT_S
from dyn_cli.launcher.worker_job import build_worker_job
from dyn_cli.process.child import ChildProcess, get_cause

_SLEEP_TIMEOUT_S = 120


class WorkerReplica:
    """One worker through all of its restarts, with the same name and slot throughout."""

    child: ChildProcess
    _engine_at_launch: EngineInfo

    def __init__(
        self,
        name: str,
        slot: WorkerSlot,
        context: LaunchContext,
        executor: Executor,
        directory: WorkerDirectory,
    ) -> None:
        self.name = name
        self.slot = slot
        self.pool = slot.pool
        self._context = context
        self._executor = executor
        self._directory = directory
        self._fault_tolerance = context.settings.fault_tolerance
        self.revision = ModelRevision()
        """The weights and adapters that the latest process has."""
        self.serving_since: float | None = None
        """When the worker first served in its slot, or None while it is starting."""
        self.is_asleep = False
        self._starts = 0
        self._status = WorkerUpdate(
            id=name,
            model=self.pool.card.name,
            pool=self.pool.name,
            address="",
            state="starting",
            role=self.pool.plan.role,
            leader_address=slot.leader_address,
        )

    @property
    def is_serving(self) -> bool:
        return self._status.state == "listening" and self.child.status is None

    @property
    def is_parked(self) -> bool:
        return self._status.state == "parked"

    async def start(self) -> None:
        """Start a new process, and wait until requests can reach it."""
        wakes, self.is_asleep = self.is_asleep, False
        if not wakes:
            self._starts += 1
        state, started_at = self.pool.state, time.monotonic()
        self._announce(
            # Requests must not wait for a parked worker, which is likely to fail again.
            state="parked" if self.is_parked else "starting",
            restarts=self._starts - 1,
            # The adapters and weights may have changed while the worker was asleep or down.
            engine=self._status.engine and state.revision.describe(self._engine_at_launch),
        )
        self.revision = state.revision.remove_adapters(state.untried_adapters)
        listening = (await self._try_to_wake() if wakes else None) or await self._spawn()
        await self._catch_up()
        state.engine, state.startup_s = listening.engine, time.monotonic() - started_at
        self._status = replace(self._status, address=listening.address, startup_s=state.startup_s)
        self._engine_at_launch = listening.engine
        await wait_first(
            self._announce_listening(),
            self.child.kill_when_frozen(self._fault_tolerance.stall_timeout_s),
        )
        if self.child.status is not None:
            raise self.child.build_error(while_starting=True)
        self.serving_since = self.serving_since or time.monotonic()
        self._context.console.show_phase(self.name, StartupPhase("ready"), done=True)

    async def apply_revision(self, revision: ModelRevision) -> None:
        """Change the serving process's weights and adapters. Raise if it fails or dies."""
        try:
            await self._send_revision(revision)
        except ConfigError:  # The worker serves as before.
            await self._announce_listening()
            raise
        await self._announce_listening()  # A change of weights has closed the links.

    async def sleep(self) -> None:
        """Let the worker's requests finish or migrate, and have it free its GPUs. Else stop it."""
        self.child.send(Sleep())
        timeout_s = self._fault_tolerance.drain_timeout_s + _SLEEP_TIMEOUT_S
        try:
            await asyncio.wait_for(self.child.expect(Asleep), timeout_s)
        except (TimeoutError, DynError):
            self._context.console.warning(f"{self.name} failed to sleep, so it is stopped.")
            await self._context.processes.kill(self.name)
        else:
            self.is_asleep, self.serving_since = True, None
        self._announce(state="dead")

    def announce_exit(self, *, is_parked: bool) -> None:
        """Tell the frontends that the process has exited, and whether it will be restarted."""
        was_killed = self.child.status == -signal.SIGKILL
        self._announce(state="parked" if is_parked else "dead", was_killed=was_killed)

    async def stop(self) -> None:
        """Let the worker's requests finish or migrate, and then kill it.

        Requests that no other worker can take keep waiting until `deregister` is called.
        """
        was_asleep, self.is_asleep = self.is_asleep, False
        if self.is_serving or was_asleep:
            self.child.drain()
            timeout_s = self._fault_tolerance.drain_timeout_s + EXIT_TIMEOUT_S
            with suppress(TimeoutError):
                await asyncio.wait_for(self.child.wait(), timeout_s)
        await self._context.processes.kill(self.name)
        self._announce(state="dead")

    async def deregister(self) -> None:
        """Tell the frontends that this stopped worker will not come back."""
        self._announce(state="removed")
        if not self.is_asleep:
            await run_in_thread(self._context.run_dir.remove_scratch_dir, self.name)

    async def _spawn(self) -> WorkerListening:
        await run_in_thread(self._context.run_dir.create_scratch_dir, self.name)
        job = await run_in_thread(
            build_worker_job, self.name, self.slot, self._context, self.revision
        )
        async with self._executor.start_worker(self.slot, job) as self.child:
            return await self._wait_until_listening()

    async def _try_to_wake(self) -> WorkerListening | None:
        """Wake the sleeping process. If that fails, kill it and return None."""
        async with self._executor.lock_gpus(self.slot, self.name):
            self._context.console.show_phase(self.name, StartupPhase("waking"))
            self.child.send(Wake(self.revision))
            try:
                return await self._wait_until_listening()
            except DynError as error:
                cause = get_cause(error)
                self._context.console.warning(f"{cause} Starting it again, since it did not wake.")
                await self._context.processes.kill(self.name)
        self._starts += 1
        self._announce(restarts=self._starts - 1)
        return None

    async def _send_revision(self, revision: ModelRevision) -> None:
        self.child.send(ApplyRevision(revision))
        try:
            failure = (await self.child.expect(RevisionApplied)).failure
        except DynError:  # `expect` would say that the worker was starting.
            raise self.child.build_error() from None
        if failure:
            raise failure.to_error()
        self.revision = revision

    async def _catch_up(self) -> None:
        """Give a process that does not serve yet the pool's latest revision, or kill it."""
        state = self.pool.state
        for name in list(state.untried_adapters):
            adapter = {name: state.revision.adapters.get(name)}
            try:
                await self._send_revision(self.revision.add_adapters(adapter))
            except ConfigError as error:  # The model itself must still serve.
                self._context.console.error(f"The LoRA adapter {name} is unloaded: {error}")
                state.revision = state.revision.add_adapters({name: None})
            state.untried_adapters.discard(name)
        try:
            while self._executor.takes_commands and self.revision != self.pool.state.revision:
                await self._send_revision(self.pool.state.revision)
        except ConfigError:
            await self._context.processes.kill(self.name)
            raise

    async def _announce_listening(self) -> None:
        """Announce the worker, and wait until requests can reach it or it has exited."""
        self._announce(state="listening", engine=self.revision.describe(self._engine_at_launch))
        await wait_first(self._directory.wait_until_routable(self.name), self.child.wait())

    def _announce(self, **changes: object) -> None:
        self._status = replace(self._status, **changes)
        self._directory.announce(self._status)

    async def _wait_until_listening(self) -> WorkerListening:
        timeout_s = self._fault_tolerance.startup_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                stall_timeout_s = self._fault_tolerance.stall_timeout_s
                return await self.child.expect_unless_stopped(WorkerListening, stall_timeout_s)
        except TimeoutError:
            await self.child.kill_with_reason(
                f"did not start within {timeout_s:g} s. If it is only slow, raise "
                "--dyn-startup-timeout"
            )
            raise self.child.build_error() from None
