"""The actor: a launcher of one child, on a node of the cluster."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dyn_cli import __version__
from dyn_cli.backends.registry import load_backend
from dyn_cli.core.errors import ConfigError, DynError, ErrorInfo, LaunchError
from dyn_cli.core.tasks import wait_first
from dyn_cli.ipc.admin import LogLine
from dyn_cli.ipc.control import (
    DownloadResult,
    Drain,
    LogMessage,
    ProbeResult,
    ProcessFailed,
    StartupPhase,
    WorkerListening,
)
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.devices.machine import CUDA_VARIABLE, HIP_VARIABLE
from dyn_cli.launcher.executors.ray.job import RayJob
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.process_manager import ProcessManager, open_process_manager
from dyn_cli.process.child import ChildProcess
from dyn_cli.worker.jobs import ProbeJob, WorkerJob


class Ended(msgspec.Struct, frozen=True, tag=True):
    pass


News = LogLine | StartupPhase | WorkerListening | ProbeResult | ProcessFailed | Ended


class _Relay(Console):
    def __init__(self) -> None:
        super().__init__()
        self.news: asyncio.Queue[News] = asyncio.Queue()

    def _print(self, source: str, message: LogMessage) -> None:
        self.news.put_nowait(LogLine(source, message.format()))

    def show_phase(self, source: str, phase: StartupPhase, *, done: bool = False) -> None:
        self.news.put_nowait(phase)


class RayWorkerActor:
    """Records travel as bytes, so that nothing depends on how Ray would serialize them."""

    def __init__(self) -> None:
        self._relay = _Relay()
        self._worker: ChildProcess | None = None

    async def run(self, encoded_job: bytes, node_address: str) -> None:
        try:
            await self._run(msgspec.msgpack.decode(encoded_job, type=RayJob), node_address)
        except (DynError, msgspec.DecodeError) as error:
            kind = ConfigError if isinstance(error, ConfigError) else LaunchError
            failure = ErrorInfo.of(kind(f"On the node {node_address}: {error}"))
            self._relay.news.put_nowait(ProcessFailed(failure))
        else:
            self._relay.news.put_nowait(Ended())

    async def news(self) -> bytes:
        """Waits for some."""
        queue = self._relay.news
        found = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
        return msgspec.msgpack.encode(found)

    async def drain(self) -> None:
        if self._worker:
            self._worker.send(Drain())

    async def _run(self, job: RayJob, node_address: str) -> None:
        if job.version != __version__:
            raise ConfigError(
                f"dyn is {__version__}, not {job.version}. Install one release on all."
            )
        python, environ = Interpreter.find(job.python), dict(os.environ)
        installation = await asyncio.to_thread(python.require, load_backend(job.work.backend))
        if isinstance(job.work, ProbeJob) and job.work.visible_gpus:
            for variable in (CUDA_VARIABLE, HIP_VARIABLE):  # it reserves none, and only looks
                environ.pop(variable, None)
        with open_run_dir(None) as files:
            # Ray kills an actor's children when it goes, and the keeper has work to do then.
            async with open_process_manager(files, self._relay, environ, indirect=True) as children:
                if isinstance(job.work, ProbeJob):
                    probed = children.ask(
                        "probe",
                        "dyn_cli.worker.subprocesses.probe",
                        job.work,
                        ProbeResult,
                        python.path,
                    )
                    self._relay.news.put_nowait(await probed)
                    return
                for warning in installation.warnings:
                    self._relay.say(f"Warning: {warning}")
                folders = {
                    theirs: (
                        await children.ask(
                            "model", "dyn_cli.launcher.models.download", fetch, DownloadResult
                        )
                    ).directory
                    for theirs, fetch in job.downloads.items()
                }
                work = _localized(job.work, folders, files.folder, node_address)
                await self._serve(children, work, python)

    async def _serve(self, children: ProcessManager, work: WorkerJob, python: Interpreter) -> None:
        self._worker = child = await children.spawn(
            "it", "dyn_cli.worker", work, python=python.path
        )
        try:
            self._relay.news.put_nowait(await child.expect(WorkerListening))
        except LaunchError:
            raise LaunchError(child.cause()) from None  # its lines have been passed on
        await wait_first(child.gone(), child.kill_when_frozen(work.fault_tolerance.stall_timeout_s))
        if child.status:
            raise LaunchError(child.cause())


def _localized(work: WorkerJob, folders: Mapping[str, str], scratch: Path, host: str) -> WorkerJob:
    def here(text: str) -> str:
        return folders.get(text, text)

    card = replace(
        work.card, model_dir=here(work.card.model_dir), tokenizer_dir=here(work.card.tokenizer_dir)
    )
    for folder in (card.model_dir, card.tokenizer_dir):
        if not Path(folder).is_dir():
            raise ConfigError(f"there is no {folder}. Put it on every node, or name a hub model.")
    assert work.links
    return replace(
        work,
        engine_args=list(map(here, work.engine_args)),
        model=replace(work.model, card=card),
        links=replace(work.links, host=host),
        scratch_dir=str(scratch),
        offload=replace(work.offload, scratch_dir=str(scratch)) if work.offload else None,
    )
