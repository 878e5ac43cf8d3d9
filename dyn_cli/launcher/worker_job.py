"""Builds the job that tells a new worker process what to run."""

from msgspec.structs import replace

from dyn_cli.core.revision import ModelRevision
from dyn_cli.launcher.admin.registry import ServerRegistry
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.executors.base import WorkerSlot
from dyn_cli.launcher.planning.kv_offload import build_offload_config
from dyn_cli.launcher.planning.split import size_default_host_tier
from dyn_cli.worker.jobs import WorkerJob


def build_worker_job(
    name: str, slot: WorkerSlot, context: LaunchContext, revision: ModelRevision
) -> WorkerJob:
    plan, card, settings = slot.pool.plan, slot.pool.card, context.settings
    separate_tokenizer = card.tokenizer_dir if card.tokenizer_dir != card.model_dir else None
    scratch_dir, tiers = context.run_dir.path / name, settings.tiers
    parts = slot.host_tier_parts
    if plan.default_host_budget:
        tiers, parts = size_default_host_tier(plan.default_host_budget, parts), 1
    offload = None
    if tiers:
        offload = build_offload_config(tiers, parts, scratch_dir)
        state_dir = str(ServerRegistry.open(context.environ).directory)
        offload = replace(offload, is_shared=plan.shares_kv, state_dir=state_dir)
    return WorkerJob(
        id=name,
        backend=plan.backend.name,
        engine_args=plan.build_engine_args(card.model_dir, separate_tokenizer),
        model=slot.pool.model,
        links=settings.links,
        scratch_dir=str(scratch_dir),
        fault_tolerance=settings.fault_tolerance,
        log_speculation=plan.settings.log_speculation,
        log_outputs=plan.settings.log_outputs,
        log_deltas=plan.settings.log_deltas,
        hf_token=plan.settings.hf_token,
        grammar_backend=plan.settings.grammar_backend,
        grammar_timeout_s=plan.settings.grammar_timeout_s,
        offload=offload,
        revision=revision,
        role=plan.role,
        otlp_traces_endpoint=plan.settings.otlp_traces_endpoint,
        peer_port=settings.kv_port,
    )
