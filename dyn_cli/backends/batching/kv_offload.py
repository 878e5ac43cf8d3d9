"""dyn's tiers under one of its own schedulers, which is both a leader's engine and its one rank."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing

from dyn_cli.backends.batching.scheduler import ScheduledRequest, TokenChunk
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.kvcache.offload.startup import open_offload_scheduler
from dyn_cli.kvcache.offload.transfer_worker import DeviceCache, TransferWorker


class Connector:
    def __init__(
        self, offload: OffloadConfig, cache: DeviceCache, block_size: int, dp_rank: int
    ) -> None:
        with ExitStack() as stack:
            self._mover = stack.enter_context(closing(TransferWorker(offload, dp_rank, 0, cache)))
            self._leader = stack.enter_context(
                open_offload_scheduler(offload, block_size=block_size, dp_rank=dp_rank)
            )
            self._stack = stack.pop_all()
        self._known_blocks: dict[ScheduledRequest, int] = {}
        self._loads: dict[ScheduledRequest, asyncio.Future[bool]] = {}

    def match(
        self, job: ScheduledRequest, computed_tokens: int, reusable_tokens: int
    ) -> int | None:
        self._known_blocks[job] = 0
        return self._leader.match(
            job,
            job.token_ids,
            computed_tokens,
            cache_salt=job.request.cache_salt,
            adapter=job.request.adapter,
            reusable_tokens=reusable_tokens,
        )

    def take_finished_loads(self) -> list[tuple[ScheduledRequest, bool]]:
        """Return each job whose load has ended, and whether the load succeeded."""
        finished = [job for job, load in self._loads.items() if load.done()]
        return [(job, self._loads.pop(job).result()) for job in finished]

    @asynccontextmanager
    async def around(
        self,
        chunks: Sequence[TokenChunk],
        loading: Mapping[ScheduledRequest, int],
        on_loaded: Callable[[], None],
    ) -> AsyncIterator[None]:
        """Wrap the step that computes `chunks`, and start the loads that are new in `loading`."""
        new_loads = {
            job: self._leader.begin_load(job, job.blocks, job.computed + tokens)
            for job, tokens in loading.items()
            if job not in self._loads
        }
        for chunk in chunks:
            job = chunk.job
            new_blocks = job.blocks[self._known_blocks[job] :]
            self._known_blocks[job] = len(job.blocks)
            self._leader.schedule(job, job.token_ids, new_blocks, chunk.start, chunk.end)
        plan = self._leader.plan()
        if plan.settle:
            await asyncio.to_thread(self._mover.settle, plan)
        for job, transfer in new_loads.items():
            assert transfer  # every block of a job has memory here
            self._loads[job] = asyncio.wrap_future(self._mover.load_in_background(transfer))
            self._loads[job].add_done_callback(lambda _: on_loaded())
        yield
        self._mover.save(plan)

    def forget(self, job: ScheduledRequest) -> None:
        self._known_blocks.pop(job, None)
        self._leader.finish(job)

    def close(self) -> None:
        self._stack.close()
