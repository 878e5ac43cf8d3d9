"""A real frontend and a real worker in the test's own process, which saves starting `dyn`."""

import asyncio
import itertools
import logging
import socket
import tempfile
import threading
from contextlib import asynccontextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import httpx

from dyn_cli.backends import sim
from dyn_cli.backends.common.grammars import build_grammar_vocabulary
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import EngineDied
from dyn_cli.core.processing import ProcessorChoice
from dyn_cli.core.tasks import TaskSet, wait_first
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.main import Frontend
from dyn_cli.grammar.libraries import GrammarLibraries
from dyn_cli.ipc.channel import encode_frame
from dyn_cli.ipc.control import Drain, ModelSpec, StartAccepting, WorkerUpdate
from dyn_cli.ipc.parent import ParentConnection
from dyn_cli.launcher.response_store import ResponseStore, serve_response_store
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.worker.handles import EngineHandle, PostprocessorHandle
from dyn_cli.worker.runner import RequestRunner
from dyn_cli.worker.server import LinkServer
from dyn_cli.worker.speculation import SpeculationStats
from dyn_cli.worker.structured_output.grammar_cache import GrammarCache
from dyn_cli.worker.structured_output.manager import StructuredOutputManager
from dyn_cli.worker.vocabulary import LazyVocabulary
from tests.support.server import Server, wait_until

NO_DELAYS = ("--step-ms", 0)


async def until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def keep_frontend_busy():
    """Return a patch under which an `InProcessServer` takes itself for busy."""

    async def report_busy(report):
        while True:
            report(True)
            await asyncio.sleep(0.001)

    return patch("dyn_cli.frontend.main.watch_load", report_busy)


def build_model_spec(card):
    own = ProcessorChoice("dyn", "it is a test")
    return ModelSpec(
        card=card, preprocessor=own, postprocessor=own, helpers=None, stop_in_reasoning=False
    )


def start_engine(card, *flags, start=sim.BACKEND.start):
    return start(EngineLaunch(list(map(str, flags)), card, Path(), lambda _: None))


def build_link_server(name, card, engine, postprocessor):
    """Return a worker's `LinkServer`. It has no grammars, and the caller must `run` it."""
    postprocessor, vocabulary = PostprocessorHandle(postprocessor), LazyVocabulary(card)
    grammars = GrammarCache(card, engine.info, 10, TaskSet())
    structured_outputs = StructuredOutputManager(card, postprocessor, vocabulary, grammars)
    runner = RequestRunner(
        card,
        EngineHandle(engine),
        postprocessor,
        structured_outputs,
        vocabulary,
        GrammarLibraries(build_grammar_vocabulary(card, engine.info.vocab_size)),
        SpeculationStats(logs=False),
    )
    return LinkServer(name, runner, engine.info, build_model_spec(card))


@asynccontextmanager
async def listening_worker(card, address, engine, postprocessor):
    server = build_link_server("worker-0", card, engine, postprocessor)
    async with server.listen(address):
        yield server


class InProcessServer(Server):
    """A frontend and one `sim` worker on a thread, with the client methods of `Server`.

    This class stands in for the launcher: it restarts the worker whenever its engine dies, unless
    `restarts_worker` is false. `flags` are the frontend's. `start` can wrap the engine.
    """

    def __init__(
        self,
        card,
        *flags,
        engine_flags=NO_DELAYS,
        start=sim.BACKEND.start,
        postprocessor=None,
        restarts_worker=True,
    ):
        self._card = card
        # The worker shares the frontend's thread, and would make it look busy at random.
        self._settings = resolve_settings(list(map(str, flags)), {"DYN_MAX_OUTPUT_DELAY": "0"})
        self._start_engine = lambda: start_engine(card, *engine_flags, start=start)
        self._postprocessor = postprocessor or default_postprocessor(card)
        self._restarts_worker = restarts_worker
        self._directory = tempfile.TemporaryDirectory(prefix="t-")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._launcher_end, self._frontend_end = socket.socketpair()
        self._records = BufferingHandler(capacity=2**30)
        # The real function would change how this whole process collects garbage.
        self._no_freezing = patch("dyn_cli.frontend.models.manager.freeze_startup_memory")
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def __enter__(self):
        logging.getLogger("dyn_cli").addHandler(self._records)
        self._no_freezing.start()
        self._send(build_model_spec(self._card))
        self._thread.start()
        wait_until(lambda: self.health() == 200)
        return self

    def __exit__(self, *_):
        self.http.close()
        self._send(Drain())
        self._thread.join(60)
        self._no_freezing.stop()
        logging.getLogger("dyn_cli").removeHandler(self._records)
        for resource in (self._launcher_end, self._frontend_end, self._listener):
            resource.close()
        self._directory.cleanup()
        assert not self._thread.is_alive()

    @property
    def log(self):
        return "\n".join(record.getMessage() for record in self._records.buffer)

    def crash_worker(self):
        self._loop.call_soon_threadsafe(self._must_crash.set)

    def _send(self, command):
        self._launcher_end.sendall(encode_frame(command))

    async def _run(self):
        self._loop, self._must_crash = asyncio.get_running_loop(), asyncio.Event()
        settings = self._settings
        store = ResponseStore(settings.api.response_store_size, settings.api.response_store_ttl_s)
        store_address = f"{self._directory.name}/responses"
        job = FrontendJob(
            listener_fd=self._listener.dup().detach(),
            address=f"{self._directory.name}/frontend",
            siblings=[],
            response_store=store_address,
            http=settings.http,
            api=settings.api,
            links=None,
            router=settings.router,
            tracing=settings.tracing,
            min_split_tokens=settings.min_split_tokens,
            autoscaling=settings.autoscaling,
            admin_socket=f"{self._directory.name}/admin",
            trace_salt="",
            token_cache_size=settings.token_cache_size,
            fault_tolerance=settings.fault_tolerance,
            limits=settings.limits,
        )
        frontend = Frontend(job, ParentConnection(self._frontend_end))
        await wait_first(
            frontend.run(), self._supervise_worker(), serve_response_store(store, store_address)
        )

    async def _supervise_worker(self):
        for restarts in itertools.count():
            engine, address = self._start_engine(), f"{self._directory.name}/link-{restarts}"
            async with listening_worker(self._card, address, engine, self._postprocessor) as worker:
                self._announce("listening", address, engine, restarts)
                self._send(StartAccepting())
                with suppress(EngineDied):
                    await wait_first(worker.run(1, 60), self._must_crash.wait())
            self._must_crash.clear()
            self._announce("dead", address, engine, restarts)
            if not self._restarts_worker:
                await asyncio.Event().wait()

    def _announce(self, state, address, engine, restarts):
        update = WorkerUpdate(
            id="worker-0",
            model=self._card.name,
            pool="default",
            address=address,
            state=state,
            restarts=restarts,
            engine=engine.info,
        )
        self._send(update)
