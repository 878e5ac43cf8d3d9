"""Collects the whole server's status and metrics, whichever frontend is asked for them."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from dyn_cli import __version__
from dyn_cli.core.engine import EngineInfo, RankLoad
from dyn_cli.core.routing import RouteTarget
from dyn_cli.core.tasks import wait_all
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.frontend.monitoring.exposition import render_metrics
from dyn_cli.frontend.monitoring.metrics import RequestMetrics
from dyn_cli.frontend.serving.service import GenerationService
from dyn_cli.ipc.snapshots import gather_snapshots
from dyn_cli.ipc.status import (
    FrontendSnapshot,
    FrontendStatus,
    ModelStatus,
    RankStatus,
    ServerStatus,
    WorkerStatus,
)
from dyn_cli.processing.parsers.formats import write_example_call
from dyn_cli.router.autoscaling import compute_wanted_workers
from dyn_cli.router.router import KvRouter


@dataclass(frozen=True, slots=True)
class StatusCollector:
    """Combines this frontend's counts with snapshots from the server's other frontends."""

    service: GenerationService
    metrics: RequestMetrics
    routing_policy: str
    frontend_name: str
    """The value of the `frontend` label, which may be empty."""
    sibling_addresses: Sequence[str]

    def take_snapshot(self) -> FrontendSnapshot:
        return FrontendSnapshot(self.frontend_name, self._build_status(), self.metrics.collect())

    async def collect_status(self) -> ServerStatus:
        return self._merge_status(await gather_snapshots(self.sibling_addresses))

    async def collect_metrics(self) -> bytes:
        """Return the body of /metrics."""
        workers = self.service.registry.workers
        fetched = await wait_all(*(worker.fetch_engine_metrics() for worker in workers))
        by_worker = {worker.id: families for worker, families in zip(workers, fetched, strict=True)}
        others = await gather_snapshots(self.sibling_addresses)
        status, snapshots = self._merge_status(others), [self.take_snapshot(), *others]
        return await asyncio.to_thread(render_metrics, status, snapshots, by_worker)

    def _merge_status(self, others: Sequence[FrontendSnapshot]) -> ServerStatus:
        status = self._build_status()
        for other in others:
            status.add(other.status)
        target = self.service.autoscaling.target_utilization
        for model in status.models:
            model.wanted_workers = compute_wanted_workers(model.demand, target)
            model.wanted_prefill_workers = compute_wanted_workers(model.prefill_demand, target)
        return status

    def _build_status(self) -> ServerStatus:
        """Return the status with this frontend's counts only."""
        service, models = self.service, self.service.registry.models
        return ServerStatus(
            version=__version__,
            draining=service.registry.is_draining,
            router=self.routing_policy,
            queued=service.admission_queue.length,
            frontends=[FrontendStatus(os.getpid())],
            models=[_describe_model(service, model) for model in models],
            workers=[
                _describe_worker(model, worker)
                for model in models
                for worker in model.workers.values()
            ],
        )


def _describe_model(service: GenerationService, model: ServedModel) -> ModelStatus:
    dispatcher = service.dispatchers[model]
    return ModelStatus(
        names=model.card.names,
        preprocessor=model.spec.preprocessor,
        postprocessor=model.spec.postprocessor,
        helper_pids=model.preprocessor.helper_pids,
        state=model.state,
        waiting=len(dispatcher.waiting),
        held=len(dispatcher.held),
        demand=service.demand_meters[model].compute_demand(),
        prefill_demand=service.demand_meters[model].compute_prefill_demand(),
        moves=dispatcher.migrations,
        splits=dispatcher.split_planner.outcomes,
        max_tokens_cap=model.card.max_tokens_cap,
        tool_call_parser=model.card.tool_parser,
        reasoning_parser=model.card.reasoning_parser,
        tool_call_example=write_example_call(model.card),
    )


def _describe_worker(model: ServedModel, worker: WorkerClient) -> WorkerStatus:
    return WorkerStatus(
        id=worker.id,
        model=model.card.name,
        pool=worker.pool,
        role=worker.role,
        pid=worker.pid,
        state=worker.state,
        restarts=worker.restarts,
        engine=_describe_engine(worker.engine) if worker.engine else None,
        ranks=[
            _describe_rank(model.router, worker, target, load)
            for target, load in zip(worker.targets, worker.engine_load, strict=True)
        ],
    )


def _describe_rank(
    router: KvRouter, worker: WorkerClient, target: RouteTarget, load: RankLoad
) -> RankStatus:
    drift = router.get_drift(target)
    return RankStatus(
        dp_rank=target.dp_rank,
        active_requests=router.get_stats(target).load.requests,
        **asdict(worker.rank_counters[target.dp_rank]),
        cached_blocks=router.count_cached_blocks(target),
        host_blocks=router.count_cached_blocks(target, "host"),
        disk_blocks=router.count_cached_blocks(target, "disk"),
        predicted_cached_tokens=drift.predicted_tokens,
        actual_cached_tokens=drift.actual_tokens,
        cache_drift=drift.is_drifting,
        capacity_blocks=worker.engine.blocks_per_rank if worker.engine else 0,
        unplaced_pages=load.unplaced_pages,
        engine_running=load.running,
        engine_waiting=load.waiting,
        speculation=load.speculation,
        tiers=load.tiers,
    )


def _describe_engine(info: EngineInfo) -> dict[str, Any]:
    return {
        "backend": info.backend,
        "version": info.version,
        "task": info.task,
        "weight_version": info.weight_version or None,
        "media": list(info.media),
        "block_size": info.block_size,
        "context_length": info.context_length,
        "cache_knowledge": info.cache_knowledge,
        "adapters": info.adapters,
        "grammar_backends": info.grammar_backends,
        "refuses": [feature for feature in info.refusals if feature != "priority"],
    }
