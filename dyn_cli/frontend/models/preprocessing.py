"""Runs a preprocessor without holding up the event loop: dyn's here, any other in helpers."""

import asyncio
import logging
import os
from functools import partial
from typing import Protocol

from dyn_cli.core.errors import DynError, EngineError, LaunchError, ServiceUnavailable
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.tasks import task_group, wait_all, wait_first
from dyn_cli.ipc.control import HelperPoolSpec, HelperReady
from dyn_cli.ipc.helper import DecodeRequest, HelperReply
from dyn_cli.process.child import ChildProcess, ChildSpec
from dyn_cli.processing.caching_preprocessor import CachingPreprocessor

log = logging.getLogger(__name__)

# A few milliseconds of work; more would stall other clients' streams.
_INLINE_BYTES = {False: 2**13, True: 2**15}
_REPLY_TIMEOUT_S = 120
_RETRY_S = 1
_TRIES = 2  # a request that kills helpers must not kill them for ever

_Question = Chat | Text | DecodeRequest


class Preprocessing(Protocol):
    async def encode(self, source: Chat | Text, size_bytes: int, salt: str | None) -> Prompt: ...

    async def decode(self, token_ids: list[int]) -> str: ...

    def stays_below(self, vocab_size: int) -> bool:
        """Whether its ids are known to, so that no prompt of its making needs checking."""

    @property
    def helper_pids(self) -> list[int]: ...


class InProcess:
    def __init__(self, preprocessor: CachingPreprocessor) -> None:
        self._preprocessor = preprocessor
        self.helper_pids: list[int] = []

    async def encode(self, source: Chat | Text, size_bytes: int, salt: str | None) -> Prompt:
        if size_bytes <= _INLINE_BYTES[self._preprocessor.is_fast]:
            return self._preprocessor.encode(source, salt)
        return await asyncio.to_thread(self._preprocessor.encode, source, salt)

    async def decode(self, token_ids: list[int]) -> str:
        return await asyncio.to_thread(self._preprocessor.decode, token_ids)

    def stays_below(self, vocab_size: int) -> bool:
        highest_id = self._preprocessor.highest_id
        return highest_id is not None and highest_id < vocab_size


class Helpers:
    """Each takes the next question when it is free. Questions wait while one is replaced."""

    def __init__(self, plan: HelperPoolSpec) -> None:
        self._plan = plan
        self._questions: asyncio.Queue[tuple[_Question, asyncio.Future[HelperReply | None]]]
        self._questions = asyncio.Queue()
        self._pids: dict[str, int] = {}

    @property
    def helper_pids(self) -> list[int]:
        return list(self._pids.values())

    async def encode(self, source: Chat | Text, size_bytes: int, salt: str | None) -> Prompt:
        prompt = (await self._ask(source)).prompt
        assert prompt is not None
        return prompt

    async def decode(self, token_ids: list[int]) -> str:
        return (await self._ask(DecodeRequest(token_ids))).text

    def stays_below(self, vocab_size: int) -> bool:
        return False

    async def run(self, started: asyncio.Future[None]) -> None:
        """If a helper cannot start, `started` gets the error, and this returns."""
        try:
            await wait_all(*(self._keep(f"helper-{n}", started) for n in range(self._plan.count)))
        except DynError as error:
            started.set_exception(error)

    async def _ask(self, question: _Question) -> HelperReply:
        for _ in range(_TRIES):
            future: asyncio.Future[HelperReply | None] = asyncio.get_running_loop().create_future()
            self._questions.put_nowait((question, future))
            if (reply := await future) is not None:
                if reply.failure:
                    raise reply.failure.error()
                return reply
        raise EngineError("The preprocessor died on this request. The server's log has more.")

    async def _keep(self, name: str, started: asyncio.Future[None]) -> None:
        plan = self._plan
        spec = ChildSpec(
            name=name,
            python=plan.python,
            module="dyn_cli.worker.subprocesses.preprocessor",
            job=plan.job,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        )
        while True:
            child = await ChildProcess.spawn(spec)
            async with task_group() as tasks:
                tasks.create_task(child.monitor(partial(log.info, "%s: %s", name), lambda _: None))
                if ran := await self._admit(child, started):
                    await wait_first(child.gone(), self._serve(child))
                    del self._pids[name]
                child.kill()
            log.warning("%s Starting another.", child.cause())
            if not ran:
                await asyncio.sleep(_RETRY_S)

    async def _admit(self, child: ChildProcess, started: asyncio.Future[None]) -> bool:
        """Only a failure of the first start is fatal. Later, requests get a 503 for a while."""
        try:
            await asyncio.wait_for(child.expect(HelperReady), self._plan.startup_timeout_s)
        except (TimeoutError, DynError) as error:
            if not started.done():
                late = LaunchError(f"{child.name} did not start within --dyn-startup-timeout.")
                raise error if isinstance(error, DynError) else late from None
            refusal = ServiceUnavailable(
                "The preprocessor cannot restart. The server's log has more."
            )
            while not (self._pids or self._questions.empty()):
                if not (future := self._questions.get_nowait()[1]).done():
                    future.set_exception(refusal)
            return False
        assert child.pid
        self._pids[child.name] = child.pid
        if len(self._pids) == self._plan.count and not started.done():
            started.set_result(None)
        return True

    async def _serve(self, child: ChildProcess) -> None:
        """Returns if the helper hangs or dies."""
        while True:
            question, future = await self._questions.get()
            if future.done():
                continue
            reply = None
            try:
                child.send(question)
                reply = await asyncio.wait_for(child.expect(HelperReply), _REPLY_TIMEOUT_S)
            except (TimeoutError, DynError):
                return
            finally:
                if not future.done():
                    future.set_result(reply)
