"""The Ray actor, which acts as the launcher of one worker or probe on a cluster node."""

import asyncio
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dyn_cli import __version__
from dyn_cli.backends.registry import load_backend
from dyn_cli.core.errors import ConfigError, DynError, ErrorInfo, LaunchError
from dyn_cli.core.nodes import RENDEZVOUS_PORTS
from dyn_cli.core.ports import find_free_ports
from dyn_cli.core.tasks import wait_first
from dyn_cli.ipc.control import (
    LogMessage,
    ProbeResult,
    ProcessFailed,
    StartupPhase,
    WorkerListening,
)
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.devices.machine import CUDA_VARIABLE, HIP_VARIABLE
from dyn_cli.launcher.executors.ray.job import ActorEvent, ActorFinished, RayJob
from dyn_cli.launcher.models.source import run_download
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.process_manager import (
    PROBE_MODULE,
    WORKER_MODULE,
    ProcessManager,
    open_process_manager,
)
from dyn_cli.process.child import ChildProcess
from dyn_cli.worker.jobs import ProbeJob, WorkerJob


class _RelayConsole(Console):
    """A console that passes everything on to the driver, whose launcher prints it."""

    def __init__(self, emit: Callable[[ActorEvent], None]) -> None:
        super().__init__()
        self._emit = emit

    def show_phase(self, source: str, phase: StartupPhase, *, done: bool = False) -> None:
        self._emit(phase)

    def _print(self, source: str, message: LogMessage) -> None:
        self._emit(message)


class RayWorkerActor:
    """The actor class. Jobs and events travel as msgpack, independent of Ray's serialization."""

    def __init__(self) -> None:
        self._events: asyncio.Queue[ActorEvent] = asyncio.Queue()
        self._emit = self._events.put_nowait
        self._console = _RelayConsole(self._emit)
        self._worker: ChildProcess | None = None

    async def run(self, encoded_job: bytes, node_address: str) -> None:
        """Run a `RayJob`. Its outcome is the last event that `poll_events` returns."""
        try:
            await self._run(msgspec.msgpack.decode(encoded_job, type=RayJob), node_address)
        except (DynError, msgspec.DecodeError) as error:
            kind = ConfigError if isinstance(error, ConfigError) else LaunchError
            self._emit(
                ProcessFailed(ErrorInfo.from_error(kind(f"On the node {node_address}: {error}")))
            )
        else:
            self._emit(ActorFinished())

    async def poll_events(self) -> bytes:
        """Wait for an event, and return all pending events as an encoded list."""
        events = [await self._events.get()]
        while not self._events.empty():
            events.append(self._events.get_nowait())
        return msgspec.msgpack.encode(events)

    async def find_rendezvous_port(self) -> int:
        return find_free_ports(RENDEZVOUS_PORTS)

    async def drain(self) -> None:
        """Ask the worker to finish its requests and exit."""
        if self._worker:
            self._worker.drain()

    async def _run(self, job: RayJob, node_address: str) -> None:
        if job.version != __version__:
            raise ConfigError(
                f"dyn {__version__} is installed, but the launcher runs dyn {job.version}. Install "
                "the same release on every node."
            )
        work, python, environ = job.work, Interpreter.find(job.python), dict(os.environ)
        installation = await asyncio.to_thread(python.require, load_backend(work.backend))
        if isinstance(work, ProbeJob) and work.visible_gpus:
            # A probe reserves no GPU, so Ray hides them all. The engine's parser needs to see them.
            for variable in (CUDA_VARIABLE, HIP_VARIABLE):
                environ.pop(variable, None)
        with open_run_dir(None) as run_dir:
            # Ray kills an actor's direct children with it, just when the reaper has to clean up.
            async with open_process_manager(
                run_dir, self._console, environ, as_grandchildren=True
            ) as processes:
                if isinstance(work, ProbeJob):
                    self._emit(
                        await processes.run_job(
                            "probe", PROBE_MODULE, work, ProbeResult, python.path
                        )
                    )
                    return
                for warning in installation.warnings:
                    self._console.warning(warning)
                directories = {
                    launcher_directory: str(await run_download(processes, download))
                    for launcher_directory, download in job.downloads.items()
                }
                work = _adapt_to_node(work, directories, run_dir.path, node_address)
                await self._run_worker(processes, work, python)

    async def _run_worker(
        self, processes: ProcessManager, job: WorkerJob, python: Interpreter
    ) -> None:
        child = await processes.spawn("the worker", WORKER_MODULE, job, python=python.path)
        self._worker = child
        try:
            timeout_s = job.fault_tolerance.stall_timeout_s
            self._emit(await child.expect_unless_stopped(WorkerListening, timeout_s))
        except LaunchError:
            # The launcher has already received the last lines, and adds them to the error itself.
            raise LaunchError(child.describe_exit()) from None
        await wait_first(child.wait(), child.kill_when_frozen(job.fault_tolerance.stall_timeout_s))
        if child.status:
            raise LaunchError(child.describe_exit())


def _adapt_to_node(
    job: WorkerJob, directories: Mapping[str, str], scratch_dir: Path, host: str
) -> WorkerJob:
    """Replace the launcher's paths and address in a job with those of this node."""

    def translate(text: str) -> str:
        return directories.get(text, text)

    card = replace(
        job.card,
        model_dir=translate(job.card.model_dir),
        tokenizer_dir=translate(job.card.tokenizer_dir),
    )
    for directory in (card.model_dir, card.tokenizer_dir):
        if not Path(directory).is_dir():
            raise ConfigError(
                f"the directory {directory} does not exist. Put the model there on every node, or "
                "name a model on the Hugging Face Hub."
            )
    assert job.links
    return replace(
        job,
        engine_args=list(map(translate, job.engine_args)),
        model=replace(job.model, card=card),
        links=replace(job.links, host=host),
        scratch_dir=str(scratch_dir),
        offload=job.offload and replace(job.offload, scratch_dir=str(scratch_dir), state_dir=None),
    )
