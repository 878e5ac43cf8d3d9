"""An `Engine` for embedding models and classifiers, which need one forward pass and no KV cache."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import NamedTuple

from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import EngineOutput, Request

PoolBatch = Callable[[list[Request]], Awaitable[Sequence[Sequence[float]]]]
"""A function that returns the embedding or the scores of each request of one batch."""

_MAX_SORTED_INPUTS = 1024  # A later request waits for at most this many inputs.


class _PendingInput(NamedTuple):
    """A request that waits for its batch."""

    request: Request
    result: asyncio.Future[Sequence[float]]


class PoolingEngine:
    """Takes the inputs that are waiting, and computes them in batches of similar lengths."""

    def __init__(self, info: EngineInfo, pool_batch: PoolBatch, max_batch_tokens: int) -> None:
        """`max_batch_tokens` counts the padding too."""
        self.info = info
        self._pool_batch = pool_batch
        self._max_batch_tokens = max_batch_tokens
        self._waiting: deque[_PendingInput] = deque()
        self._num_running = 0
        self._has_work = asyncio.Event()

    async def pool(self, request: Request) -> Sequence[float]:
        pending = _PendingInput(request, asyncio.get_running_loop().create_future())
        self._waiting.append(pending)
        self._has_work.set()
        return await pending.result

    def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        raise InvalidRequest("This model does not generate text.")

    async def run(self, publish: PublishEvents) -> None:
        while True:
            await self._has_work.wait()
            count = min(len(self._waiting), _MAX_SORTED_INPUTS)
            inputs = [self._waiting.popleft() for _ in range(count)]
            if not self._waiting:
                self._has_work.clear()
            inputs.sort(key=lambda pending: len(pending.request.token_ids))
            while inputs := [pending for pending in inputs if not pending.result.cancelled()]:
                self._num_running = len(inputs)
                size = max(1, self._max_batch_tokens // len(inputs[-1].request.token_ids))
                inputs, batch = inputs[:-size], inputs[-size:]
                results = await self._pool_batch([pending.request for pending in batch])
                for pending, result in zip(batch, results, strict=True):
                    if not pending.result.cancelled():
                        pending.result.set_result(result)
            self._num_running = 0

    def load(self) -> list[RankLoad]:
        return [RankLoad(self._num_running, len(self._waiting))]

    def close(self) -> None:
        self._waiting.clear()
