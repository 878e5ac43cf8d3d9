"""An `Engine` built from one scheduler per data-parallel rank and a model runner."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Protocol

from dyn_cli.backends.batching.kv_offload import BatchOffloadConnector
from dyn_cli.backends.batching.scheduler import (
    BatchScheduler,
    SampledToken,
    ScheduledSequence,
    SchedulerConfig,
    TokenChunk,
)
from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import EngineOutput, Request
from dyn_cli.core.tasks import wait_all

# How soon an idle rank schedules again while sequences wait, as they do for a disk or a mask.
_RESCHEDULE_DELAY_S = 0.001

_RUNNER_METHODS = (
    *("expand_media", "load_adapter", "unload_adapter", "update_weights", "sleep", "wake"),
)
"""The optional methods of an `Engine`, which this one has if its runner does."""

ChunkResult = SampledToken | EngineError | None
"""A chunk's new tokens, an error that fails only its sequence, or None if it samples nothing."""


class ModelRunner(Protocol):
    """Computes the steps that the schedulers choose. All ranks of a worker share one runner."""

    async def add_sequence(self, seq: ScheduledSequence) -> None:
        """Set up a sequence's state before it is queued. May raise `InvalidRequest`."""

    def remove_sequence(self, seq: ScheduledSequence) -> None:
        """Drop the state of a finished or aborted sequence. Called between steps."""

    async def step(self, chunks: Sequence[TokenChunk]) -> list[ChunkResult]:
        """Compute the chunks and return one result for each. Must yield to the event loop."""

    def close(self) -> None: ...


class _OutputQueue(deque[EngineOutput | EngineError]):
    """One sequence's unread outputs. An `asyncio.Queue` would be a sixth of a token's CPU cost."""

    __slots__ = ("not_empty",)
    not_empty: asyncio.Future[None]


@dataclass(slots=True)
class _RankState:
    """One data-parallel rank's scheduler, and what its step loop needs beside it."""

    scheduler: BatchScheduler
    connector: BatchOffloadConnector | None = None
    has_work: asyncio.Event = field(default_factory=asyncio.Event)
    closed: list[ScheduledSequence] = field(default_factory=list)
    """Sequences whose `generate` call has ended, to be removed before the next step.

    They cannot be removed at once, because the current step may still be writing to their blocks.
    """


class BatchingEngine:
    """Runs a step loop for each rank, and streams each sequence's outputs to its caller."""

    def __init__(
        self,
        info: EngineInfo,
        config: SchedulerConfig,
        runner: ModelRunner,
        connectors: Sequence[BatchOffloadConnector] = (),
    ) -> None:
        """Pass one connector for each rank to enable KV offload, or none to disable it."""
        self.info = info
        self._runner = runner
        for name in _RUNNER_METHODS:
            setattr(self, name, getattr(runner, name, None))
        if connectors:
            self._ranks = [
                _RankState(BatchScheduler(config, connector.count_loadable_tokens), connector)
                for connector in connectors
            ]
        else:
            self._ranks = [_RankState(BatchScheduler(config)) for _ in range(info.dp_size)]
        self._queues: dict[ScheduledSequence, _OutputQueue] = {}

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        rank = self._ranks[request.dp_rank]
        seq = ScheduledSequence(request, request.token_ids + request.generated)
        await self._runner.add_sequence(seq)
        queue = self._queues[seq] = _OutputQueue()
        create_future = asyncio.get_running_loop().create_future
        rank.scheduler.add(seq)
        rank.has_work.set()
        try:
            while True:
                if not queue:
                    queue.not_empty = create_future()
                    await queue.not_empty
                output = queue.popleft()
                if isinstance(output, EngineError):
                    raise output
                yield output
                if output.finish:
                    return
        finally:
            del self._queues[seq]
            rank.closed.append(seq)
            rank.has_work.set()

    async def run(self, publish: PublishEvents) -> None:
        await wait_all(*(self._run_rank(dp_rank, publish) for dp_rank in range(len(self._ranks))))

    async def reset_prefix_cache(self) -> bool:
        pools = [rank.scheduler.pool for rank in self._ranks]
        if any(pool.num_free_blocks < pool.num_blocks for pool in pools):
            return False
        for pool in pools:
            pool.reset()
        return True

    def load(self) -> list[RankLoad]:
        schedulers = [rank.scheduler for rank in self._ranks]
        return [
            RankLoad(len(scheduler.running), len(scheduler.waiting) + len(scheduler.loading))
            for scheduler in schedulers
        ]

    def close(self) -> None:
        self._runner.close()
        for rank in self._ranks:
            if rank.connector:
                rank.connector.close()

    async def _run_rank(self, dp_rank: int, publish: PublishEvents) -> None:
        """Schedule and compute one rank's steps until cancelled."""
        rank = self._ranks[dp_rank]
        scheduler, connector = rank.scheduler, rank.connector
        while True:
            rank.has_work.clear()
            self._update_between_steps(rank)
            chunks = scheduler.schedule()
            # The connector also runs when there are no chunks, because it starts the loads.
            async with (
                connector.wrap_step(chunks, scheduler.loading, on_loaded=rank.has_work.set)
                if connector
                else nullcontext()
            ):
                results = await self._runner.step(chunks) if chunks else []
            if chunks:
                self._deliver_results(scheduler, chunks, results)
                # Publish before yielding to the callers, so that the router's index is already up
                # to date when a client sends its next turn.
                events = scheduler.pool.take_events()
                if events and self.info.cache_events:
                    publish(dp_rank, events)
            elif scheduler.waiting or scheduler.running:
                await asyncio.sleep(_RESCHEDULE_DELAY_S)
            else:
                await rank.has_work.wait()

    def _update_between_steps(self, rank: _RankState) -> None:
        """Resume the sequences whose loads have ended, and remove those that were closed."""
        if rank.connector:
            for seq, succeeded in rank.connector.take_finished_loads():
                rank.scheduler.finish_load(seq, succeeded=succeeded)
        closed, rank.closed = rank.closed, []
        for seq in closed:
            if seq in rank.scheduler.loading:  # a load is still writing to its blocks
                rank.closed.append(seq)
                continue
            rank.scheduler.remove(seq)
            self._runner.remove_sequence(seq)
            if rank.connector:
                rank.connector.remove_sequence(seq)

    def _deliver_results(
        self, scheduler: BatchScheduler, chunks: list[TokenChunk], results: list[ChunkResult]
    ) -> None:
        """Record a step's results in the scheduler, and queue the outputs for their callers."""
        for chunk, result in zip(chunks, results, strict=True):
            output: EngineOutput | EngineError | None
            if isinstance(result, EngineError):
                scheduler.remove(chunk.seq)
                output = result
            else:
                output = scheduler.complete(chunk, result)
            queue = self._queues.get(chunk.seq)  # None if the caller left during the step
            if output is not None and queue is not None:
                queue.append(output)
                if not queue.not_empty.done():
                    queue.not_empty.set_result(None)
