"""Keeps the helper processes of one grammar library. The first question starts the first."""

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
_PATIENCE_S = 0.5  # a start takes longer than most questions, so those wait for a busy process
_START_TIMEOUT_S = 300


class SlowGrammar(InvalidRequest):
    """Unlike other refusals, this may not hold on a quieter machine."""


class GrammarCompilerPool:
    def __init__(self, job: GrammarCompilerJob, timeout_s: float, tasks: TaskSet) -> None:
        self._job = job
        self._timeout_s = timeout_s
        self._tasks = tasks
        self._idle: list[ChildProcess] = []
        self._slots = asyncio.Semaphore(_MAX_PROCESSES)
        self._turn = asyncio.Lock()

    async def translate(self, rule: GrammarRule) -> str:
        """The source of a grammar that compiles. Raises `InvalidRequest` with the bare reason."""
        async with self._slots:
            async with self._turn:
                child = await self._free_child()
                asking = self._tasks.start(self._ask(child, rule))
                await asyncio.wait([asking], timeout=_PATIENCE_S)
            if isinstance(result := await asking, DynError):
                raise result
            return result

    async def _ask(self, child: ChildProcess, rule: GrammarRule) -> str | DynError:
        child.send(rule)
        try:
            reply = await asyncio.wait_for(child.expect(HelperReply), self._timeout_s)
        except TimeoutError:
            child.kill()
            return SlowGrammar(
                f"it took over {self._timeout_s:g} s to compile, which is --dyn-grammar-timeout"
            )
        except DynError:
            return InvalidRequest("it crashed the compiler, or took too much memory")
        if self._idle:
            child.kill()
        else:
            self._idle.append(child)
        return reply.failure.error() if reply.failure else reply.text

    async def _free_child(self) -> ChildProcess:
        while self._idle:
            if (child := self._idle.pop()).status is None:
                return child
        spec = ChildSpec(
            name=f"{self._job.backend}'s compiler",
            python=sys.executable,
            module="dyn_cli.worker.subprocesses.grammar_compiler",
            job=self._job,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        )
        child = await ChildProcess.spawn(spec)
        # Its output quotes clients' schemas, so it stays out of the log.
        self._tasks.start(child.monitor(lambda _: None, lambda _: None))
        try:
            await asyncio.wait_for(child.expect(HelperReady), _START_TIMEOUT_S)
        except ConfigError as error:
            raise InvalidRequest(str(error).rstrip(".")) from error
        except (LaunchError, TimeoutError) as error:
            child.kill()
            raise ServiceUnavailable(f"{child.name} did not start.{child.last_lines()}") from error
        return child
