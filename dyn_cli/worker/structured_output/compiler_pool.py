"""A pool of helper processes that compile grammars with one library."""

import asyncio
import os
import sys

from dyn_cli.core.errors import (
    ConfigError,
    DynError,
    InvalidRequest,
    LaunchError,
    ServiceUnavailable,
)
from dyn_cli.core.grammar import GrammarRule
from dyn_cli.core.tasks import TaskSet
from dyn_cli.ipc.control import HelperReady
from dyn_cli.ipc.helper import HelperReply
from dyn_cli.process.child import ChildProcess, ChildSpec
from dyn_cli.worker.jobs import GrammarCompilerJob

_MAX_PROCESSES = 4
# Starting a process takes longer than most compilations. So a rule waits this long for a busy
# process before the pool starts another one.
_WAIT_FOR_BUSY_PROCESS_S = 0.5
_START_TIMEOUT_S = 300


class GrammarTimeout(InvalidRequest):
    """A grammar took too long to compile. Unlike other rejections, this depends on the CPU load."""


class GrammarCompilerPool:
    """Starts compiler processes on demand, up to four at once, and keeps one when it is idle."""

    def __init__(self, job: GrammarCompilerJob, timeout_s: float, tasks: TaskSet) -> None:
        self._job = job
        self._timeout_s = timeout_s
        self._tasks = tasks
        self._idle: list[ChildProcess] = []
        self._starting: asyncio.Task[DynError | None] | None = None
        self._slots = asyncio.Semaphore(_MAX_PROCESSES)
        self._dispatch_lock = asyncio.Lock()

    async def compile(self, rule: GrammarRule) -> str:
        """Return the rule as source in the library's syntax, having checked that it compiles.

        The message of an `InvalidRequest` is only the reason, for the caller to put in a sentence.
        """
        async with self._slots:
            compilation = None
            try:
                async with self._dispatch_lock:
                    child = await self._acquire_process()
                    compilation = self._tasks.start(self._compile_in(child, rule))
                    await asyncio.wait([compilation], timeout=_WAIT_FOR_BUSY_PROCESS_S)
                result = await asyncio.shield(compilation)
            except asyncio.CancelledError:
                # Nobody wants the result. The process is worth keeping only if it is free soon.
                if compilation:
                    await asyncio.wait([compilation], timeout=_WAIT_FOR_BUSY_PROCESS_S)
                    if not compilation.done():
                        child.kill()
                        self._start_process_if_none()
                raise
            if isinstance(result, DynError):
                raise result
            return result

    async def _compile_in(self, child: ChildProcess, rule: GrammarRule) -> str | DynError:
        child.send(rule)
        try:
            reply = await asyncio.wait_for(child.expect(HelperReply), self._timeout_s)
        except TimeoutError:
            child.kill()
            return GrammarTimeout(
                f"it took over {self._timeout_s:g} s to compile, which is the limit set by "
                "--dyn-grammar-timeout"
            )
        except DynError:
            return InvalidRequest("it crashed the compiler, or took too much memory")
        if self._idle:
            child.kill()
        else:
            self._idle.append(child)
        return reply.failure.to_error() if reply.failure else reply.text

    async def _acquire_process(self) -> ChildProcess:
        """Return an idle process that is still alive, or wait for a new one."""
        while True:
            while self._idle:
                child = self._idle.pop()
                if child.status is None:
                    return child
            self._start_process_if_none()
            assert self._starting
            # The start is shielded, so that the process serves the next rule if this is dropped.
            error = await asyncio.shield(self._starting)
            if error:
                raise error

    def _start_process_if_none(self) -> None:
        if not self._idle and (self._starting is None or self._starting.done()):
            self._starting = self._tasks.start(self._start_process())

    async def _start_process(self) -> DynError | None:
        """Add a process to the idle ones, or return the reason why that failed."""
        spec = ChildSpec(
            name=f"{self._job.backend}'s compiler",
            python=sys.executable,
            module="dyn_cli.worker.subprocesses.grammar_compiler",
            job=self._job,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        )
        try:
            child = await ChildProcess.spawn(spec)
        except OSError as error:
            return ServiceUnavailable(f"The system refused to start {spec.name}: {error.strerror}.")
        # The compiler's output quotes clients' schemas, so it is not forwarded to the log.
        self._tasks.start(child.monitor())
        try:
            await asyncio.wait_for(child.expect(HelperReady), _START_TIMEOUT_S)
        except ConfigError as error:
            return InvalidRequest(str(error).rstrip("."))
        except (LaunchError, TimeoutError):
            child.kill()
            return ServiceUnavailable(f"{child.name} did not start.{child.format_last_lines()}")
        self._idle.append(child)
        return None
