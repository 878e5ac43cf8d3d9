"""The worker's side of the helper process that compiles grammars with one library."""

import asyncio
import os
import sys
from contextlib import suppress
from itertools import count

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
from dyn_cli.worker.jobs import GrammarCompilerJob, GrammarTask

_MAX_COMPILATIONS = 8
_START_TIMEOUT_S = 300


class GrammarTimeout(InvalidRequest):
    """A grammar took too long to compile. Unlike other rejections, this depends on the CPU load."""


class GrammarCompilerPool:
    """Compiles up to eight rules at once, each in a fork of one process that starts on demand."""

    def __init__(self, job: GrammarCompilerJob, timeout_s: float, tasks: TaskSet) -> None:
        self._job = job
        self._timeout_s = timeout_s
        self._tasks = tasks
        self._starting: asyncio.Task[ChildProcess | DynError] | None = None
        self._slots = asyncio.Semaphore(_MAX_COMPILATIONS)
        self._task_ids = count()
        self._replies: dict[int, asyncio.Future[HelperReply]] = {}

    async def compile(self, rule: GrammarRule) -> str:
        """Return the rule as source in the library's syntax, having checked that it compiles.

        The message of an `InvalidRequest` is only the reason, for the caller to put in a sentence.
        Cancelling this ends the compilation.
        """
        async with self._slots:
            child, task_id = await self._get_process(), next(self._task_ids)
            future: asyncio.Future[HelperReply] = asyncio.get_running_loop().create_future()
            self._replies[task_id] = future
            child.send(GrammarTask(task_id, rule))
            try:
                reply = await asyncio.wait_for(future, self._timeout_s)
            except TimeoutError:
                raise GrammarTimeout(
                    f"it took over {self._timeout_s:g} s to compile, which is the limit set by "
                    "--dyn-grammar-timeout"
                ) from None
            finally:
                if self._replies.pop(task_id, None):
                    child.send(GrammarTask(task_id, None))
        if reply.failure:
            raise reply.failure.to_error()
        return reply.text

    async def _get_process(self) -> ChildProcess:
        """Return the helper process, after starting one if there is none."""
        if self._starting is None:
            self._starting = self._tasks.start(self._start_process())
        # The start is shielded, so that the process serves the next rule if this one is dropped.
        result = await asyncio.shield(self._starting)
        if isinstance(result, DynError):
            self._starting = None
            raise type(result)(str(result))
        return result

    async def _start_process(self) -> ChildProcess | DynError:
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
        self._tasks.start(self._deliver_replies(child))
        return child

    async def _deliver_replies(self, child: ChildProcess) -> None:
        """Resolve each compilation, and fail the open ones once the process has died."""
        with suppress(DynError):
            while True:
                reply = await child.expect(HelperReply)
                future = self._replies.pop(reply.task_id, None)
                if future and not future.done():
                    future.set_result(reply)
        self._starting = None
        for future in self._replies.values():
            if not future.done():
                future.set_exception(ServiceUnavailable(f"{child.name} died. Retry the request."))
