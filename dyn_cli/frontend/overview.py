"""The status and the metrics of the whole tree, whichever frontend is asked."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from dyn_cli.core.metrics import Family
from dyn_cli.core.tasks import together
from dyn_cli.frontend.exposition import render
from dyn_cli.frontend.fleet import Fleet
from dyn_cli.frontend.metrics import Metrics
from dyn_cli.frontend.status import status
from dyn_cli.link.shares import gather_shares
from dyn_cli.link.status import Share, TreeStatus


@dataclass(frozen=True, slots=True)
class Overview:
    fleet: Fleet
    metrics: Metrics
    router: str
    siblings: Sequence[str]

    def share(self) -> Share:
        return Share(status(self.fleet, self.router), self.metrics.families())

    async def status(self) -> TreeStatus:
        return (await self._whole())[0]

    async def exposition(self) -> bytes:
        workers = self.fleet.workers
        engines = await together(*(worker.engine_metrics() for worker in workers))
        by_worker = {worker.id: found for worker, found in zip(workers, engines, strict=True)}
        return await asyncio.to_thread(render, *await self._whole(), by_worker)

    async def _whole(self) -> tuple[TreeStatus, list[Family]]:
        others, own = await gather_shares(self.siblings), self.share()
        for other in others:
            own.status.add(other.status)
            own.metrics += other.metrics
        return own.status, own.metrics
