"""An `Engine` made of one scheduler per rank and a model that computes their steps."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Protocol

from dyn_cli.backends.batching.kv_offload import Connector
from dyn_cli.backends.batching.scheduler import (
    BatchScheduler,
    SampledToken,
    ScheduledRequest,
    SchedulerConfig,
    TokenChunk,
)
from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import EngineOutput, Request
from dyn_cli.core.tasks import wait_all

_ASK_AGAIN_S = 0.001


class Model(Protocol):
    async def prepare(self, job: ScheduledRequest) -> None:
        """Called before the job is queued. May raise `InvalidRequest`."""

    def forget(self, job: ScheduledRequest) -> None:
        """Called between steps, once the job has left."""

    async def step(self, chunks: Sequence[TokenChunk]) -> list[SampledToken | EngineError | None]:
        """One result per chunk; None for those that do not sample. Must yield to the loop."""

    def close(self) -> None: ...


class _Mailbox(deque[EngineOutput | EngineError]):
    """`asyncio.Queue` would be a sixth of a token's cost."""

    __slots__ = ("news",)
    news: asyncio.Future[None]


@dataclass(slots=True)
class _Rank:
    scheduler: BatchScheduler
    tiers: Connector | None = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    left: list[ScheduledRequest] = field(default_factory=list)
    """Jobs whose callers have gone. A step in flight may still be writing to their blocks."""


class BatchingEngine:
    def __init__(
        self,
        info: EngineInfo,
        limits: SchedulerConfig,
        model: Model,
        tiers: Sequence[Connector] = (),
    ) -> None:
        """`tiers` has one for each rank, or none."""
        self.info = info
        self._model = model
        self._ranks = [_Rank(BatchScheduler(limits, each.match), each) for each in tiers] or [
            _Rank(BatchScheduler(limits)) for _ in range(info.dp_size)
        ]
        self._outputs: dict[ScheduledRequest, _Mailbox] = {}

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        rank = self._ranks[request.dp_rank]
        job = ScheduledRequest(request, request.token_ids + request.generated)
        await self._model.prepare(job)
        outputs = self._outputs[job] = _Mailbox()
        new_future = asyncio.get_running_loop().create_future
        rank.scheduler.add(job)
        rank.wake.set()
        try:
            while True:
                if not outputs:
                    outputs.news = new_future()
                    await outputs.news
                if isinstance(output := outputs.popleft(), EngineError):
                    raise output
                yield output
                if output.finish:
                    return
        finally:
            del self._outputs[job]
            rank.left.append(job)
            rank.wake.set()

    async def run(self, publish: PublishEvents) -> None:
        await wait_all(*(self._run_rank(n, publish) for n in range(len(self._ranks))))

    def load(self) -> list[RankLoad]:
        schedulers = [rank.scheduler for rank in self._ranks]
        return [RankLoad(len(s.running), len(s.waiting) + len(s.loading)) for s in schedulers]

    def close(self) -> None:
        self._model.close()
        for rank in self._ranks:
            if rank.tiers:
                rank.tiers.close()

    def _settle_between_steps(self, rank: _Rank) -> None:
        for job, succeeded in rank.tiers.take_finished_loads() if rank.tiers else ():
            rank.scheduler.finish_load(job, succeeded=succeeded)
        left, rank.left = rank.left, []
        for job in left:
            if job in rank.scheduler.loading:  # its blocks are still being written
                rank.left.append(job)
                continue
            rank.scheduler.remove(job)
            self._model.forget(job)
            if rank.tiers:
                rank.tiers.forget(job)

    async def _run_rank(self, dp_rank: int, publish: PublishEvents) -> None:
        rank = self._ranks[dp_rank]
        scheduler = rank.scheduler
        while True:
            rank.wake.clear()
            self._settle_between_steps(rank)
            chunks, tiers = scheduler.schedule(), rank.tiers
            async with (
                tiers.around(chunks, scheduler.loading, rank.wake.set) if tiers else nullcontext()
            ):
                results = await self._model.step(chunks) if chunks else []
            if not chunks:
                await (asyncio.sleep(_ASK_AGAIN_S) if scheduler.waiting else rank.wake.wait())
                continue
            for chunk, sampled in zip(chunks, results, strict=True):
                output: EngineOutput | EngineError | None
                if isinstance(sampled, EngineError):
                    scheduler.remove(chunk.job)
                    output = sampled
                else:
                    output = scheduler.complete(chunk, sampled)
                if output is not None and (mailbox := self._outputs.get(chunk.job)) is not None:
                    mailbox.append(output)
                    if not mailbox.news.done():
                        mailbox.news.set_result(None)
            # Before any caller sees its output, so a follow-up turn finds the index up to date.
            if (events := scheduler.pool.take_events()) and self.info.cache_events:
                publish(dp_rank, events)
