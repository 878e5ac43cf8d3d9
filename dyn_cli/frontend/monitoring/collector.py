"""The status and the metrics of the whole tree, whichever frontend is asked."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from dyn_cli.core.tasks import wait_all
from dyn_cli.frontend.models.registry import ModelRegistry
from dyn_cli.frontend.monitoring.exposition import render_metrics
from dyn_cli.frontend.monitoring.metrics import RequestMetrics
from dyn_cli.frontend.monitoring.status import status
from dyn_cli.ipc.snapshots import gather_snapshots
from dyn_cli.ipc.status import FrontendSnapshot, ServerStatus


@dataclass(frozen=True, slots=True)
class StatusCollector:
    fleet: ModelRegistry
    metrics: RequestMetrics
    router: str
    name: str
    siblings: Sequence[str]

    def share(self) -> FrontendSnapshot:
        return FrontendSnapshot(self.name, status(self.fleet, self.router), self.metrics.collect())

    async def status(self) -> ServerStatus:
        return self._with(await gather_snapshots(self.siblings))

    async def exposition(self) -> bytes:
        workers = self.fleet.workers
        engines = await wait_all(*(worker.engine_metrics() for worker in workers))
        by_worker = {worker.id: found for worker, found in zip(workers, engines, strict=True)}
        others = await gather_snapshots(self.siblings)
        shares = [self.share(), *others]
        return await asyncio.to_thread(render_metrics, self._with(others), shares, by_worker)

    def _with(self, others: Sequence[FrontendSnapshot]) -> ServerStatus:
        whole = status(self.fleet, self.router)
        for other in others:
            whole.add(other.status)
        return whole
