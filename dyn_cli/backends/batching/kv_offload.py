"""Connects a `BatchScheduler` to the KV cache's host and disk tiers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing

from dyn_cli.backends.batching.scheduler import ScheduledSequence, TokenChunk
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.kvcache.offload.startup import open_offload_scheduler
from dyn_cli.kvcache.offload.transfer_worker import DeviceCache, TransferWorker


class BatchOffloadConnector:
    """The KV connector of one data-parallel rank of a `BatchingEngine`.

    vLLM splits a connector between its scheduler process and its worker processes. Here one object
    holds both halves: the `OffloadScheduler` that plans copies and the `TransferWorker` that makes
    them.
    """

    def __init__(
        self, offload: OffloadConfig, cache: DeviceCache, block_size: int, dp_rank: int
    ) -> None:
        with ExitStack() as stack:
            self._worker = stack.enter_context(closing(TransferWorker(offload, dp_rank, 0, cache)))
            self._scheduler = stack.enter_context(
                open_offload_scheduler(offload, block_size=block_size, dp_rank=dp_rank)
            )
            self._stack = stack.pop_all()
        self._num_reported_blocks: dict[ScheduledSequence, int] = {}
        """How many of each sequence's blocks the offload scheduler has been told about."""
        self._loads: dict[ScheduledSequence, asyncio.Future[bool]] = {}

    def count_loadable_tokens(
        self, seq: ScheduledSequence, computed_tokens: int, reusable_tokens: int
    ) -> int | None:
        """Look up a sequence that is about to be admitted. This is the `OffloadLookup`."""
        self._num_reported_blocks[seq] = 0
        return self._scheduler.match(
            seq,
            seq.token_ids,
            computed_tokens,
            cache_salt=seq.request.cache_salt,
            adapter=seq.request.adapter,
            media=seq.media,
            reusable_tokens=reusable_tokens,
        )

    def take_finished_loads(self) -> list[tuple[ScheduledSequence, bool]]:
        """Return each sequence whose load has ended, and whether the load succeeded."""
        finished = [seq for seq, load in self._loads.items() if load.done()]
        return [(seq, self._loads.pop(seq).result()) for seq in finished]

    @asynccontextmanager
    async def wrap_step(
        self,
        chunks: Sequence[TokenChunk],
        loading: Mapping[ScheduledSequence, int],
        on_loaded: Callable[[], None],
    ) -> AsyncIterator[None]:
        """Start the new loads in `loading` before a step, and save its new blocks after it."""
        new_loads = {
            seq: self._scheduler.begin_load(seq, seq.block_ids, seq.num_computed_tokens + tokens)
            for seq, tokens in loading.items()
            if seq not in self._loads
        }
        for chunk in chunks:
            seq = chunk.seq
            new_blocks = seq.block_ids[self._num_reported_blocks[seq] :]
            self._num_reported_blocks[seq] = len(seq.block_ids)
            self._scheduler.schedule(seq, seq.token_ids, new_blocks, chunk.start, chunk.end)
        plan = self._scheduler.plan()
        if plan.settle:  # earlier saves still read from blocks that are about to be overwritten
            await asyncio.to_thread(self._worker.settle, plan)
        for seq, transfer in new_loads.items():
            assert transfer  # only engines that free blocks outside a sliding window skip a load
            self._loads[seq] = asyncio.wrap_future(self._worker.load_in_background(transfer))
            self._loads[seq].add_done_callback(lambda _: on_loaded())
        yield
        self._worker.save(plan)

    def remove_sequence(self, seq: ScheduledSequence) -> None:
        self._num_reported_blocks.pop(seq, None)
        self._scheduler.finish(seq)

    def close(self) -> None:
        self._stack.close()
