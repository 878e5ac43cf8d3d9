"""The worker process: starts the engine, then serves it until told to drain."""

import asyncio
import signal
from collections.abc import Callable
from pathlib import Path

from dyn_cli.backends.registry import load_backend
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.tasks import race
from dyn_cli.link.control import Phase, Ready
from dyn_cli.link.parent import Parent, run_child
from dyn_cli.worker.jobs import WorkerJob
from dyn_cli.worker.processors import load_postprocessor
from dyn_cli.worker.server import LinkServer


def main(job: WorkerJob, parent: Parent) -> None:
    backend = load_backend(job.backend)
    postprocessor = load_postprocessor(job.postprocessor, backend, job.card)  # before any weights
    launch = EngineLaunch(
        job.engine_args, job.card, Path(job.scratch_dir), lambda name: parent.report(Phase(name))
    )
    engine = backend.start(launch)
    with asyncio.Runner(loop_factory=_loop_factory()) as runner:
        runner.run(_serve(job, parent, LinkServer(engine, postprocessor, job.card)))
        # After a failure the keeper cleans up, which cannot hang.
        engine.close()


async def _serve(job: WorkerJob, parent: Parent, server: LinkServer) -> None:
    async def until_drained() -> None:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        parent.report(Ready())
        await race(terminated.wait(), parent.drain_requested())
        await server.drain(job.drain_timeout_s)

    async with server.listening(job.address):
        await race(server.run(job.heartbeat_s), until_drained())


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    try:
        import uvloop
    except ImportError:  # the engine's environment need not have it
        return asyncio.new_event_loop
    return uvloop.new_event_loop


if __name__ == "__main__":
    run_child(WorkerJob, main)
