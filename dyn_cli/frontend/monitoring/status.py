"""One frontend's part of /dyn/status."""

import os
from dataclasses import asdict
from typing import Any

from dyn_cli import __version__
from dyn_cli.core.engine import EngineInfo
from dyn_cli.frontend.models.registry import ModelRegistry, ServedModel
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.ipc.status import FrontendStatus, ModelStatus, RankStatus, ServerStatus, WorkerStatus


def status(fleet: ModelRegistry, router: str) -> ServerStatus:
    return ServerStatus(
        version=__version__,
        draining=fleet.draining,
        router=router,
        queued=fleet.queue.length,
        frontends=[FrontendStatus(os.getpid())],
        models=[_model(model) for model in fleet.models],
        workers=[_worker(model, w) for model in fleet.models for w in model.workers.values()],
    )


def _model(model: ServedModel) -> ModelStatus:
    return ModelStatus(
        names=model.card.names,
        preprocessor=model.plan.preprocessor,
        postprocessor=model.plan.postprocessor,
        helper_pids=model.preprocessing.helper_pids,
        waiting=len(model.waiting),
        moves=model.moves,
        max_tokens_cap=model.card.max_tokens_cap,
        tool_call_parser=model.card.tool_parser,
        reasoning_parser=model.card.reasoning_parser,
    )


def _worker(model: ServedModel, worker: WorkerClient) -> WorkerStatus:
    return WorkerStatus(
        id=worker.id,
        model=model.card.name,
        pool=worker.pool,
        pid=worker.pid,
        state=worker.state,
        restarts=worker.restarts,
        engine=_engine(worker.engine) if worker.engine else None,
        ranks=[
            RankStatus(
                dp_rank=target.dp_rank,
                active_requests=model.router.get_stats(target).load.requests,
                **asdict(worker.tallies[target.dp_rank]),
                cached_blocks=model.router.cached_blocks(target),
                host_blocks=model.router.cached_blocks(target, "host"),
                disk_blocks=model.router.cached_blocks(target, "disk"),
                predicted_cached_tokens=model.router.get_drift(target).predicted_tokens,
                actual_cached_tokens=model.router.get_drift(target).actual_tokens,
                cache_drift=model.router.get_drift(target).drifting,
                capacity_blocks=worker.engine.blocks_per_rank if worker.engine else 0,
                unplaced_pages=load.unplaced_pages,
                engine_running=load.running,
                engine_waiting=load.waiting,
                speculation=load.speculation,
                tiers=load.tiers,
            )
            for target, load in zip(worker.targets, worker.engine_load, strict=True)
        ],
    )


def _engine(info: EngineInfo) -> dict[str, Any]:
    return {
        "backend": info.backend,
        "version": info.version,
        "block_size": info.block_size,
        "context_length": info.context_length,
        "cache_knowledge": info.cache_knowledge,
        "adapters": info.adapters,
        "grammar_backends": info.grammar_backends,
        "refuses": list(info.refusals),
    }
