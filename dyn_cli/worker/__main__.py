"""The worker process: starts the engine, then serves it until told to drain."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from dyn_cli.backends.registry import load_backend
from dyn_cli.core.backend import Backend, EngineLaunch
from dyn_cli.core.engine import Engine, EngineInfo
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import check_default_sampling
from dyn_cli.core.processing import Postprocessor
from dyn_cli.core.tasks import TaskSet, wait_first
from dyn_cli.grammar.libraries import find_allowed_backends
from dyn_cli.ipc.control import StartupPhase, WorkerListening
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.process.tuning import freeze_startup_memory
from dyn_cli.worker.jobs import WorkerJob
from dyn_cli.worker.kv_offload import TieredEngine, expecting_tiers
from dyn_cli.worker.logprobs import LazyTokenBytes
from dyn_cli.worker.plugins import CheckedEngine
from dyn_cli.worker.processors import load_postprocessor
from dyn_cli.worker.runner import RequestRunner
from dyn_cli.worker.server import LinkServer
from dyn_cli.worker.speculation import SpeculationTally
from dyn_cli.worker.structured_output.grammar_cache import GrammarCache
from dyn_cli.worker.structured_output.manager import StructuredOutputManager

log = logging.getLogger("dyn_cli.worker")


def main(job: WorkerJob, parent: ParentConnection) -> None:
    if job.hf_token:  # for what the engine downloads itself, such as adapters and draft models
        os.environ["HF_TOKEN"] = job.hf_token
    backend = load_backend(job.backend)
    postprocessor = load_postprocessor(job.model.postprocessor, backend, job.card)  # before weights
    launch = EngineLaunch(
        job.engine_args,
        job.card,
        Path(job.scratch_dir),
        lambda name: parent.report(StartupPhase(name)),
        wants_speculation=job.log_speculation,
        grammar_backends=find_allowed_backends(job.grammar_backend)
        if job.card.eos_token_ids
        else (),
        offload=job.offload,
    )
    engine = _start(backend, launch)
    with asyncio.Runner(loop_factory=_loop_factory()) as runner:
        if warm_up := getattr(engine, "warm_up", None):
            runner.run(warm_up())
        info = _info(job, backend, engine)  # vLLM learns its cache's layout while it warms up
        runner.run(_serve(job, parent, engine, info, postprocessor))
        # After a failure the keeper cleans up, which cannot hang.
        engine.close()


def _start(backend: Backend, launch: EngineLaunch) -> Engine:
    if launch.offload:
        with expecting_tiers(launch.offload) as listener:
            return TieredEngine(backend.start(launch), launch.offload, listener)
    engine = backend.start(launch)
    return CheckedEngine(engine) if backend.validate_outputs else engine


def _info(job: WorkerJob, backend: Backend, engine: Engine) -> EngineInfo:
    """What the engine says of itself, within what its backend declares."""
    refusals = backend.features.refusals() | engine.info.refusals
    if "structured_outputs" not in refusals and not engine.info.grammar_backends:
        refusals["structured_outputs"] = (
            f"Run `pip install llguidance` for {sys.executable}."
            if job.card.eos_token_ids
            else "The model has no end-of-sequence token, with which a grammar could end."
        )
    if "structured_outputs" in refusals and job.grammar_backend != "auto":
        raise ConfigError(
            f"--dyn-grammar-backend: the {backend.name} backend cannot enforce grammars. "
            f"{refusals['structured_outputs'] or 'Leave it out.'}"
        )
    events = engine.info.cache_events and "cache_events" in backend.features.honoured
    info = replace(engine.info, backend=backend.name, refusals=refusals, cache_events=events)
    if info.cache_knowledge == "predicted":
        log.info("This engine gives no usable cache events, so the router predicts what it holds.")
    check_default_sampling(job.card, backend.name, refusals)
    if job.log_speculation and not info.reports_speculation:
        log.warning(
            "--dyn-log-speculation will log nothing. This engine does not speculate, or "
            "does not report it for each request."
        )
    return info


async def _serve(
    job: WorkerJob,
    parent: ParentConnection,
    engine: Engine,
    info: EngineInfo,
    postprocessor: Postprocessor,
) -> None:
    background, spellings = TaskSet(), LazyTokenBytes(job.card)
    grammars = GrammarCache(job.card, info, job.grammar_timeout_s, background)
    shaper = StructuredOutputManager(job.card, postprocessor, spellings, grammars)
    tally = SpeculationTally(logs=job.log_speculation)
    pipeline = RequestRunner(
        engine,
        postprocessor,
        shaper,
        spellings,
        tally,
        logs_outputs=job.log_outputs,
        logs_deltas=job.log_deltas,
    )
    server = LinkServer(job.id, pipeline, info, job.model)

    fault_tolerance, must_leave = job.fault_tolerance, asyncio.Event()

    async def until_drained(address: str) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, must_leave.set)
        freeze_startup_memory()
        parent.report(WorkerListening(address, info))
        await must_leave.wait()
        await server.drain(fault_tolerance.drain_timeout_s)

    async with background, server.listening(job.links or f"{job.scratch_dir}/link") as address:
        await wait_first(
            server.run(fault_tolerance.stall_timeout_s, fault_tolerance.progress_timeout_s),
            parent.follow(lambda _drain: must_leave.set()),
            until_drained(address),
        )


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    try:
        import uvloop
    except ImportError:  # the engine's environment need not have it
        return asyncio.new_event_loop
    return uvloop.new_event_loop


if __name__ == "__main__":
    run_child(WorkerJob, main)
