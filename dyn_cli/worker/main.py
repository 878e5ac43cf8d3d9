"""A worker's life: start the engine, warm it up, serve it, and drain when asked to."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from dyn_cli.backends.common.grammars import build_grammar_vocabulary
from dyn_cli.backends.registry import load_backend
from dyn_cli.core.backend import Backend, EngineLaunch
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError, EngineDied
from dyn_cli.core.features import check_default_sampling
from dyn_cli.core.tasks import TaskSet, wait_first
from dyn_cli.grammar.libraries import GrammarLibraries, find_allowed_backends
from dyn_cli.ipc.control import ControlCommand, Drain, StartupPhase, WorkerListening
from dyn_cli.ipc.parent import ParentConnection
from dyn_cli.worker.commands import CommandHandler
from dyn_cli.worker.handles import EngineHandle, PostprocessorHandle, start_engine
from dyn_cli.worker.jobs import WorkerJob
from dyn_cli.worker.processors import load_postprocessor
from dyn_cli.worker.revisions import RevisionLoader
from dyn_cli.worker.runner import RequestRunner
from dyn_cli.worker.server import LinkServer
from dyn_cli.worker.speculation import SpeculationStats
from dyn_cli.worker.structured_output.grammar_cache import GrammarCache
from dyn_cli.worker.structured_output.manager import StructuredOutputManager
from dyn_cli.worker.vocabulary import LazyVocabulary

log = logging.getLogger(__name__)


def run_worker(job: WorkerJob, parent: ParentConnection) -> None:
    """Run a worker until it has drained. Raise if the engine fails to start, dies or hangs."""
    if job.hf_token:  # The engine downloads some files itself, such as adapters and draft models.
        os.environ["HF_TOKEN"] = job.hf_token
    backend = load_backend(job.backend)
    if job.node and job.node.rank:
        assert backend.follow
        backend.follow(_build_launch(job, parent))
        raise EngineDied("one of its engine's processes has exited")
    # Load the postprocessor first, so that a wrong parser name fails before the weights load.
    postprocessor = load_postprocessor(job.model.postprocessor, backend, job.card)
    engine = start_engine(backend, _build_launch(job, parent))
    with asyncio.Runner(loop_factory=_choose_loop_factory()) as loop:
        loop.run(engine.warm_up())
        # Read the info only now, because vLLM learns its KV cache's layout while it warms up.
        info = _resolve_engine_info(job, backend, engine.info)
        if job.offload and job.offload.is_shared:
            links = job.links and replace(job.links, port=job.peer_port)
            info = loop.run(engine.start_sharing(job.offload, info, links))
        _check_abilities(engine, info)
        if job.role != "both" and info.task != "generate":
            raise ConfigError(
                f"{job.card.name} does not generate text, so it has no prefill and decode to "
                "split. Remove --dyn-prefill-workers or --dyn-role."
            )
        loop.run(_serve(job, parent, engine, info, postprocessor))
        # A failure skips this on purpose: closing a broken engine can hang, and the reaper, which
        # cannot hang, kills the engine's processes anyway.
        engine.close()


def _build_launch(job: WorkerJob, parent: ParentConnection) -> EngineLaunch:
    # A grammar must end with an end-of-sequence token, so a model without one gets no grammars.
    grammar_backends = find_allowed_backends(job.grammar_backend) if job.card.eos_token_ids else ()
    return EngineLaunch(
        args=job.engine_args,
        card=job.card,
        scratch_dir=Path(job.scratch_dir),
        announce=lambda phase: parent.report(StartupPhase(phase)),
        wants_speculation=job.log_speculation,
        grammar_backends=grammar_backends,
        offload=job.offload,
        role=job.role,
        host=job.links.public_host if job.links else "127.0.0.1",
        node=job.node,
        otlp_traces_endpoint=job.otlp_traces_endpoint,
    )


def _resolve_engine_info(job: WorkerJob, backend: Backend, reported: EngineInfo) -> EngineInfo:
    """Limit what the engine reports to what its backend declares, and check the job against it."""
    unsupported = backend.features.refusals() | reported.refusals
    if "structured_outputs" not in unsupported and not reported.grammar_backends:
        unsupported["structured_outputs"] = (
            f"Run `pip install llguidance` for {sys.executable}."
            if job.card.eos_token_ids
            else "The model has no end-of-sequence token, which a grammar needs in order to end."
        )
    if "structured_outputs" in unsupported and job.grammar_backend != "auto":
        raise ConfigError(
            f"--dyn-grammar-backend: the {backend.name} backend cannot enforce grammars. "
            f"{unsupported['structured_outputs'] or 'Remove the flag.'}"
        )
    has_events = reported.cache_events and "cache_events" in backend.features.honoured
    media = {kind: n for kind, n in reported.media.items() if n and kind in job.card.media}
    info = replace(
        reported, backend=backend.name, refusals=unsupported, cache_events=has_events, media=media
    )
    if info.cache_knowledge == "predicted":
        log.info(
            "This engine publishes no usable KV cache events, so the router predicts what it holds."
        )
    check_default_sampling(job.card, backend.name, unsupported)
    if job.log_speculation and not info.reports_speculation:
        log.warning(
            "--dyn-log-speculation will log nothing. This engine does not use speculative "
            "decoding, or does not report it for each request."
        )
    return info


def _check_abilities(engine: EngineHandle, info: EngineInfo) -> None:
    """Reject an engine whose info promises a method that it lacks."""
    if info.task in ("embed", "classify") and not engine.pooler:
        raise ConfigError(f"The backend's task is {info.task}, so its engine needs a pool method.")
    if info.can_sleep and not engine.sleeper:
        raise ConfigError("The backend can sleep, so its engine needs the methods sleep and wake.")
    if info.media and not engine.media_expander:
        raise ConfigError("The backend takes media, so its engine needs an expand_media method.")


async def _serve(
    job: WorkerJob,
    parent: ParentConnection,
    engine: EngineHandle,
    info: EngineInfo,
    postprocessor: PostprocessorHandle,
) -> None:
    tasks, vocabulary = TaskSet(logs_errors=True), LazyVocabulary(job.card)
    grammars = GrammarCache(job.card, info, job.grammar_timeout_s, tasks)
    runner = RequestRunner(
        card=job.card,
        engine=engine,
        postprocessor=postprocessor,
        structured_outputs=StructuredOutputManager(job.card, postprocessor, vocabulary, grammars),
        vocabulary=vocabulary,
        grammars=GrammarLibraries(build_grammar_vocabulary(job.card, info.vocab_size)),
        max_mask_time_s=job.fault_tolerance.max_mask_time_s,
        speculation=SpeculationStats(logs=job.log_speculation),
        log_outputs=job.log_outputs,
        log_deltas=job.log_deltas,
    )
    server = LinkServer(job.id, runner, info, job.model)
    revisions = RevisionLoader(engine, job.card, runner.requests_by_adapter, tasks)
    timeouts, commands = job.fault_tolerance, asyncio.Queue[ControlCommand]()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, commands.put_nowait, Drain())
    async with tasks, server.listen(job.links or f"{job.scratch_dir}/link") as address:
        listening = WorkerListening(address, info)
        handler = CommandHandler(
            parent, engine, server, revisions, listening, timeouts.drain_timeout_s
        )
        await wait_first(
            server.run(timeouts.stall_timeout_s, timeouts.progress_timeout_s),
            parent.receive_commands(commands.put_nowait),
            handler.run(job.revision, commands),
        )


def _choose_loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    try:
        import uvloop
    except ImportError:  # The engine's environment may not have it.
        return asyncio.new_event_loop
    return uvloop.new_event_loop
