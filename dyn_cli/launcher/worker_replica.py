"""Starting and stopping one worker, and announcing each change of its state."""

import asyncio
import signal
from contextlib import suppress

from msgspec.structs import replace

from dyn_cli.core.tasks import run_in_thread, wait_first
from dyn_cli.ipc.control import Drain, StartupPhase, WorkerListening, WorkerUpdate
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.base import WorkerDirectory
from dyn_cli.launcher.executors.base import Executor, WorkerSlot
from dyn_cli.launcher.planning.kv_offload import build_offload_config
from dyn_cli.launcher.supervisor import EXIT_TIMEOUT_S
from dyn_cli.process.child import ChildProcess
from dyn_cli.worker.jobs import WorkerJob


class WorkerReplica:
    """One worker through all of its restarts, with the same name and slot throughout."""

    child: ChildProcess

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
        self._scratch_dir = context.run_dir.path / name
        self._starts = 0
        self._status = WorkerUpdate(
            id=name, model=self.pool.card.name, pool=self.pool.name, address="", state="starting"
        )

    @property
    def is_serving(self) -> bool:
        return self._status.state == "listening" and self.child.status is None

    @property
    def is_parked(self) -> bool:
        return self._status.state == "parked"

    async def start(self) -> None:
        """Start a new process, and wait until requests can reach it."""
        # Requests must not wait for a parked worker, which is likely to fail again.
        self._announce(state="parked" if self.is_parked else "starting", restarts=self._starts)
        self._starts += 1
        await run_in_thread(self._context.run_dir.create_scratch_dir, self.name)
        async with self._executor.start_worker(self.slot, self._build_job()) as child:
            self.child = child
            listening = await self._wait_until_listening()
        self._announce(state="listening", address=listening.address, engine=listening.engine)
        await wait_first(
            self._directory.wait_until_routable(self.name),
            child.wait(),
            child.kill_when_frozen(self._fault_tolerance.stall_timeout_s),
        )
        if child.status is not None:
            raise child.build_error(while_starting=True)
        self._context.console.show_phase(self.name, StartupPhase("ready"), done=True)

    def announce_exit(self, *, is_parked: bool) -> None:
        """Tell the frontends that the process has exited, and whether it will be restarted."""
        was_killed = self.child.status == -signal.SIGKILL
        self._announce(state="parked" if is_parked else "dead", was_killed=was_killed)

    async def stop(self) -> None:
        """Let the worker's requests finish or migrate, and then kill it.

        Requests that no other worker can take keep waiting until `deregister` is called.
        """
        if self.is_serving:
            self.child.send(Drain())
            timeout_s = self._fault_tolerance.drain_timeout_s + EXIT_TIMEOUT_S
            with suppress(TimeoutError):
                await asyncio.wait_for(self.child.wait(), timeout_s)
        await self._context.processes.kill(self.name)
        self._announce(state="dead")

    async def deregister(self) -> None:
        """Tell the frontends that this stopped worker will not come back."""
        self._announce(state="removed")
        await run_in_thread(self._context.run_dir.remove_scratch_dir, self.name)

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

    def _build_job(self) -> WorkerJob:
        plan, card, settings = self.pool.plan, self.pool.card, self._context.settings
        separate_tokenizer = card.tokenizer_dir if card.tokenizer_dir != card.model_dir else None
        offload = None
        if settings.tiers:
            parts = self.slot.host_tier_parts
            offload = build_offload_config(settings.tiers, parts, self._scratch_dir)
        return WorkerJob(
            id=self.name,
            backend=plan.backend.name,
            engine_args=plan.build_engine_args(card.model_dir, separate_tokenizer),
            model=self.pool.model,
            links=settings.links,
            scratch_dir=str(self._scratch_dir),
            fault_tolerance=self._fault_tolerance,
            log_speculation=plan.settings.log_speculation,
            log_outputs=plan.settings.log_outputs,
            log_deltas=plan.settings.log_deltas,
            hf_token=plan.settings.hf_token,
            grammar_backend=plan.settings.grammar_backend,
            grammar_timeout_s=plan.settings.grammar_timeout_s,
            offload=offload,
        )
