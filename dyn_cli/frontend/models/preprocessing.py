"""Runs a model's preprocessor without blocking the event loop.

dyn's own preprocessor runs in the frontend. An engine's or a user's runs in helper processes.
"""

import asyncio
import logging
import os
import sys
from typing import Protocol

from dyn_cli.core.errors import DynError, EngineError, LaunchError, ServiceUnavailable
from dyn_cli.core.packed import PackedPrompt
from dyn_cli.core.processing import Chat, Text
from dyn_cli.core.tasks import task_group, wait_all, wait_first
from dyn_cli.frontend.threads import HUGE_REQUEST_BYTES, run_by_size
from dyn_cli.ipc.control import HelperPoolSpec, HelperReady
from dyn_cli.ipc.helper import DecodeRequest, HelperReply
from dyn_cli.process.child import ChildProcess, ChildSpec
from dyn_cli.processing.caching_preprocessor import CachingPreprocessor
from dyn_cli.processing.prompt_size import (
    check_estimate,
    iter_input_chunks,
    may_be_too_long,
)

log = logging.getLogger(__name__)

# The largest requests to tokenize on the event loop, with fastokens and without it. Each takes a
# few milliseconds; more would stall other clients' streams.
_MAX_INLINE_BYTES_FAST = 2**15
_MAX_INLINE_BYTES_SLOW = 2**13
_REPLY_TIMEOUT_S = 120
_RESTART_DELAY_S = 1
_MAX_ATTEMPTS = 2  # so that a request that crashes helpers cannot crash them forever

_HelperRequest = Chat | Text | DecodeRequest
_PendingCall = tuple[_HelperRequest, asyncio.Future[HelperReply | None]]
"""A request and its reply, which is None if the helper died or hung."""


class AsyncPreprocessor(Protocol):
    """A model's preprocessor as the serving layer calls it."""

    async def encode(
        self, source: Chat | Text, body_bytes: int, salt: str | None, max_tokens: int = sys.maxsize
    ) -> PackedPrompt:
        """Render and tokenize `source`. Only calls with equal `salt` share cached tokens.

        This may raise `TextTooLong` instead, if the result would be far over `max_tokens`.
        """

    async def decode(self, token_ids: list[int]) -> str: ...

    def fits_vocabulary(self, vocab_size: int) -> bool:
        """Return whether every id from `encode` is known to be below `vocab_size`."""

    @property
    def helper_pids(self) -> list[int]: ...


class InProcessPreprocessor:
    """Runs dyn's preprocessor on the event loop for small requests, and on a thread otherwise."""

    def __init__(self, preprocessor: CachingPreprocessor) -> None:
        self._preprocessor = preprocessor
        self.helper_pids: list[int] = []

    async def encode(
        self, source: Chat | Text, body_bytes: int, salt: str | None, max_tokens: int = sys.maxsize
    ) -> PackedPrompt:
        is_fast = self._preprocessor.is_fast
        if body_bytes <= (_MAX_INLINE_BYTES_FAST if is_fast else _MAX_INLINE_BYTES_SLOW):
            return PackedPrompt(self._preprocessor.encode(source, salt, max_tokens))
        if body_bytes > HUGE_REQUEST_BYTES and may_be_too_long(body_bytes, max_tokens):
            # Rendering would make several copies of the text before that could be judged.
            await _check_input_length(self, source, body_bytes, max_tokens)
        encode = self._preprocessor.encode
        return PackedPrompt(await run_by_size(body_bytes, encode, source, salt, max_tokens))

    async def decode(self, token_ids: list[int]) -> str:
        return await asyncio.to_thread(self._preprocessor.decode, token_ids)

    def fits_vocabulary(self, vocab_size: int) -> bool:
        highest_id = self._preprocessor.highest_id
        return highest_id is not None and highest_id < vocab_size


class HelperPoolPreprocessor:
    """Runs a preprocessor in a pool of helper processes, and restarts those that die or hang.

    The helpers take calls from one queue, so calls wait while a helper restarts.
    """

    def __init__(self, spec: HelperPoolSpec, stall_timeout_s: float) -> None:
        self._stall_timeout_s = stall_timeout_s
        self._spec = spec
        self._calls: asyncio.Queue[_PendingCall] = asyncio.Queue()
        self._pids: dict[str, int] = {}

    @property
    def helper_pids(self) -> list[int]:
        return list(self._pids.values())

    async def encode(
        self, source: Chat | Text, body_bytes: int, salt: str | None, max_tokens: int = sys.maxsize
    ) -> PackedPrompt:
        # The rendered text stays inside the helper, so this judges the text that goes into it. A
        # user's preprocessor may shorten a long prompt on purpose.
        if may_be_too_long(body_bytes, max_tokens) and self._spec.job.preprocessor.code != "user":
            await _check_input_length(self, source, body_bytes, max_tokens)
        prompt = (await self._call(source)).prompt
        assert prompt is not None
        return PackedPrompt.from_prompt(prompt)

    async def decode(self, token_ids: list[int]) -> str:
        return (await self._call(DecodeRequest(token_ids))).text

    def fits_vocabulary(self, vocab_size: int) -> bool:
        return False

    async def run(self, started: asyncio.Future[None]) -> None:
        """Keep the helpers running until cancelled, and resolve `started` once all are ready.

        If a helper's first start fails, `started` gets the error and this method returns.
        """
        names = [f"helper-{n}" for n in range(self._spec.count)]
        try:
            await wait_all(*(self._supervise(name, started) for name in names))
        except DynError as error:
            started.set_exception(error)

    async def _call(self, request: _HelperRequest) -> HelperReply:
        for _ in range(_MAX_ATTEMPTS):
            future: asyncio.Future[HelperReply | None] = asyncio.get_running_loop().create_future()
            self._calls.put_nowait((request, future))
            reply = await future
            if reply is None:
                continue
            if reply.failure:
                raise reply.failure.to_error()
            return reply
        raise EngineError("The preprocessor died on this request. See the server's log.")

    async def _supervise(self, name: str, started: asyncio.Future[None]) -> None:
        spec = ChildSpec(
            name=name,
            python=self._spec.python,
            module="dyn_cli.worker.subprocesses.preprocessor",
            job=self._spec.job,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        )
        while True:
            try:
                child = await ChildProcess.spawn(spec)
            except OSError as error:
                problem = f"The system refused to start {name}: {error.strerror}."
                if not started.done():
                    raise LaunchError(problem) from error
                log.warning("%s Trying again.", problem)
                await asyncio.sleep(_RESTART_DELAY_S)
                continue
            async with task_group() as tasks:
                tasks.create_task(child.monitor(child.relay_log))
                became_ready = await self._wait_until_ready(child, started)
                if became_ready:
                    await wait_first(child.wait(), self._serve_calls(child))
                    del self._pids[name]
                child.kill()
            log.warning("%s Restarting the preprocessor helper.", child.describe_exit())
            if not became_ready:
                await asyncio.sleep(_RESTART_DELAY_S)

    async def _wait_until_ready(self, child: ChildProcess, started: asyncio.Future[None]) -> bool:
        """Return whether the helper became ready. Only a failure of the first start raises."""
        try:
            ready = child.expect_unless_stopped(HelperReady, self._stall_timeout_s)
            await asyncio.wait_for(ready, self._spec.startup_timeout_s)
        except (TimeoutError, DynError) as error:
            if not started.done():
                late = LaunchError(f"{child.name} did not start within --dyn-startup-timeout.")
                raise error if isinstance(error, DynError) else late from None
            if not self._pids:
                self._fail_queued_calls()
            return False
        assert child.pid
        self._pids[child.name] = child.pid
        if len(self._pids) == self._spec.count and not started.done():
            started.set_result(None)
        return True

    def _fail_queued_calls(self) -> None:
        error = ServiceUnavailable("The preprocessor cannot restart. See the server's log.")
        while not self._calls.empty():
            _, future = self._calls.get_nowait()
            if not future.done():
                future.set_exception(error)

    async def _serve_calls(self, child: ChildProcess) -> None:
        """Pass queued calls to one helper, until it hangs or dies."""
        while True:
            request, future = await self._calls.get()
            if future.done():  # the caller was cancelled
                continue
            reply = None
            try:
                child.send(request)
                reply = await asyncio.wait_for(child.expect(HelperReply), _REPLY_TIMEOUT_S)
            except (TimeoutError, DynError):
                return
            finally:
                if not future.done():
                    future.set_result(reply)


async def _check_input_length(
    preprocessor: AsyncPreprocessor, source: Chat | Text, body_bytes: int, max_tokens: int
) -> None:
    """Raise `TextTooLong` if the texts in `source` alone are far over `max_tokens`."""
    chunks, num_tokens = iter_input_chunks(source), 0
    while chunk := await run_by_size(body_bytes, lambda: next(chunks, "")):
        prompt = await preprocessor.encode(Text(chunk, add_special_tokens=False), len(chunk), None)
        num_tokens += len(prompt.token_ids)
        check_estimate(num_tokens, max_tokens)
