"""The frontend's client for one worker: its link, its open streams and its last known state."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import msgspec
from msgspec.structs import replace

from dyn_cli.core.engine import EngineInfo, RankLoad
from dyn_cli.core.errors import LinkError, ServiceUnavailable
from dyn_cli.core.kv_transfer import KvTransfer, WorkerRole
from dyn_cli.core.metrics import MetricFamily
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.packed import PackedTokens
from dyn_cli.core.request import Delta, Request
from dyn_cli.core.routing import RouteTarget
from dyn_cli.core.tasks import wait_first
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.link import (
    PROTOCOL_VERSION,
    AbortRequest,
    CacheReset,
    CacheUpdate,
    EngineMetrics,
    GenerateRequest,
    Heartbeat,
    IsolationState,
    LinkRejected,
    MergeOutputs,
    MetricsRequest,
    ResetCache,
    ResetOutcome,
    SequenceOutput,
    StepOutputs,
    ToFrontend,
    ToWorker,
    WorkerDraining,
    WorkerHello,
)
from dyn_cli.ipc.status import WorkerState
from dyn_cli.router.router import KvRouter

log = logging.getLogger(__name__)

OpenLink = Callable[[], Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]]]
_Link = MessageChannel[ToFrontend, ToWorker]

_RECONNECT_DELAY_S = 0.5
_CHECKS_PER_STALL_TIMEOUT = 10
_METRICS_TIMEOUT_S = 1


@dataclass(slots=True)
class RankCounters:
    """The work that one data-parallel rank has done for this frontend."""

    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_seconds: float = 0
    """The sum, over `requests`, of the time from sending a request to its first output."""


class StreamListener(Protocol):
    """The receiver of one stream, which is one sequence's traffic on a link."""

    def on_output(self, output: SequenceOutput) -> None: ...

    def on_isolation_changed(self, state: IsolationState) -> None: ...

    def try_recall(self, dp_rank: int) -> bool:
        """Leave the rank's queue if the sequence is in it, and return whether it has."""

    def try_migrate(self) -> None:
        """Migrate to another worker if that is possible, because this one is draining."""

    def on_worker_lost(self, *, crashed: bool) -> None:
        """Handle the end of the link. `crashed` is false if the worker was draining."""


class WorkerClient:
    """Sends sequences to one worker, delivers their outputs, and keeps the router informed.

    The client outlives the worker's restarts. `on_ready` is called whenever the link comes up, and
    `on_changed` whenever `state` or `engine` is set.
    """

    def __init__(
        self,
        worker_id: str,
        card: ModelCard,
        router: KvRouter,
        on_ready: Callable[[], Awaitable[None]],
        on_changed: Callable[[], None] = lambda: None,
    ) -> None:
        self.id = worker_id
        self._state: WorkerState = "starting"
        self._on_changed = on_changed
        self.restarts = 0
        self.was_killed = False
        """Whether the last exit that the launcher has reported was by SIGKILL."""
        self.startup_s: float = 0
        self.is_listed = True
        """False once the worker's registration has left etcd. The link is then not reopened."""
        self.pool = ""
        self.role: WorkerRole = "both"
        self.rank_counters: defaultdict[int, RankCounters] = defaultdict(RankCounters)
        self.pid: int | None = None
        self._engine: EngineInfo | None = None
        self.engine_key = b""
        """A value that is equal for workers whose engines have the same configuration."""
        self.targets: list[RouteTarget] = []
        """One for each data-parallel rank, while the link is up."""
        self.engine_load: list[RankLoad] = []
        self.is_first_release = False
        """Whether the worker runs dyn 0.1.0, which drops request fields that it does not know."""
        self._card = card
        self._router = router
        self._on_ready = on_ready
        self._link: _Link | None = None
        self._extensions: frozenset[str] = frozenset()
        self._max_output_delay_s: float = 0
        self._streams: dict[int, StreamListener] = {}
        self._stream_ids = count()
        self._drained = asyncio.Event()
        self._missed_checks = 0
        self._has_logged_outage = False
        self._metrics: list[MetricFamily] = []
        self._metrics_arrived = asyncio.Event()
        self._cache_resets: deque[asyncio.Future[ResetOutcome]] = deque()

    @property
    def state(self) -> WorkerState:
        return self._state

    @state.setter
    def state(self, state: WorkerState) -> None:
        self._state = state
        self._on_changed()

    @property
    def engine(self) -> EngineInfo | None:
        return self._engine

    @engine.setter
    def engine(self, engine: EngineInfo | None) -> None:
        self._engine = engine
        self.engine_key = msgspec.msgpack.encode(engine and replace(engine, peer_addresses=()))
        self._on_changed()

    @property
    def is_drained(self) -> bool:
        """Whether the link has closed, or is closing, because the worker asked for that."""
        return self._drained.is_set()

    def open_stream(self, listener: StreamListener) -> int:
        """Return the id of a new stream. A draining worker stays until its last one is closed.

        The caller must call `close_stream`, however the sequence ends.
        """
        stream_id = next(self._stream_ids)
        self._streams[stream_id] = listener
        return stream_id

    def send_request(
        self,
        stream_id: int,
        request: Request,
        prompt_ids: PackedTokens,
        prefill_tokens: int,
        emitted: Delta | None = None,
        *,
        is_suspect: bool = False,
        may_merge: bool = False,
        expands_media: bool = False,
        transfer: KvTransfer | None = None,
    ) -> None:
        """Start an open stream's sequence. `emitted` is a migrated sequence's output so far."""
        assert self._link is not None
        if request.media:  # The engine expands the placeholders itself.
            packed = b""
        elif "packed_prompt" in self._extensions:
            packed = prompt_ids.tobytes()
        else:
            request, packed = replace(request, token_ids=prompt_ids.tolist()), b""
        self._link.send(
            GenerateRequest(
                stream_id,
                request,
                prefill_tokens,
                emitted,
                is_suspect,
                packed,
                may_merge,
                expands_media,
                transfer,
            )
        )

    def close_stream(self, stream_id: int, *, finished: bool) -> None:
        """Stop delivering a stream's outputs, and abort its sequence unless that has finished."""
        if self._streams.pop(stream_id, None) and not finished and self._link:
            self._link.send(AbortRequest(stream_id))
        if self.state == "draining":  # Not at once: the sequence's next worker may pull from here.
            asyncio.get_running_loop().call_soon(self._check_drained)

    def merge_outputs(self, max_delay_s: float) -> None:
        """Let the worker delay outputs this long to merge them, for as long as its link is up."""
        if self._link and "merging" in self._extensions and max_delay_s != self._max_output_delay_s:
            self._max_output_delay_s = max_delay_s
            self._link.send(MergeOutputs(max_delay_s))

    def fail_streams(self, reason: str) -> None:
        for stream_id, listener in list(self._streams.items()):
            listener.on_output(SequenceOutput.from_error(stream_id, ServiceUnavailable(reason)))

    def migrate_all(self) -> None:
        """Ask each open sequence to migrate, if this worker is draining."""
        if self.state == "draining":
            for listener in list(self._streams.values()):
                listener.try_migrate()

    def recall_queued(self) -> None:
        """Take back the newest sequences, as many as wait in the engine, for a new worker."""
        for dp_rank, load in enumerate(self.engine_load):
            num_waiting = load.waiting
            for listener in reversed(list(self._streams.values())):
                if num_waiting:
                    num_waiting -= listener.try_recall(dp_rank)

    async def fetch_engine_metrics(self) -> list[MetricFamily]:
        """Return the engine's own metrics, or the previous ones if the worker is slow to reply."""
        if self._link is None:
            return []
        self._metrics_arrived.clear()
        self._link.send(MetricsRequest())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._metrics_arrived.wait(), _METRICS_TIMEOUT_S)
        return self._metrics

    async def reset_cache(self) -> ResetOutcome:
        """Have the worker empty its prefix cache. One without a link counts as busy."""
        if self._link is None:
            return "busy"
        if "cache_reset" not in self._extensions:
            return "unsupported"
        self._cache_resets.append(asyncio.get_running_loop().create_future())
        self._link.send(ResetCache())
        return await asyncio.shield(self._cache_resets[-1])

    async def run(self, open_link: OpenLink, stall_timeout_s: float) -> None:
        """Keep the link up until cancelled, or until the worker has drained or is unlisted."""
        self._drained.clear()
        while self.is_listed:
            try:
                await wait_first(self._run_link(open_link), self._detect_stall(stall_timeout_s))
                return
            except (LinkError, OSError) as error:
                if not self._has_logged_outage:
                    log.warning("The link to %s is down: %s.", self.id, str(error) or "no reply")
                self.state, self._has_logged_outage = "unreachable", True
            await asyncio.sleep(_RECONNECT_DELAY_S)

    async def _run_link(self, open_link: OpenLink) -> None:
        link: _Link = MessageChannel(*await open_link(), ToFrontend)
        try:
            self._on_connected(link, await link.receive())
            await self._on_ready()
            await wait_first(self._receive_messages(link), self._drained.wait())
        finally:
            self._on_disconnected()
            await link.close()

    def _on_connected(self, link: _Link, hello: ToFrontend) -> None:
        """Check the worker's first message, and add its ranks and their caches to the router."""
        if not isinstance(hello, WorkerHello) or hello.protocol_version != PROTOCOL_VERSION:
            raise LinkError("the worker runs an incompatible version of dyn")
        if hello.worker != self.id:  # a dead worker stays listed until its etcd lease expires
            raise LinkError("another worker has its address now")
        if hello.card.tokenizer_digest != self._card.tokenizer_digest:
            raise LinkError("the worker has another tokenizer than the frontend")
        if self.state == "unreachable":
            log.info("The link to %s is up again.", self.id)
        self._has_logged_outage = False
        engine, self._extensions = hello.engine, hello.extensions
        self.is_first_release = not hello.extensions
        self._link, self.pid, self.engine = link, hello.pid, engine
        self.targets = [RouteTarget(self.id, rank) for rank in range(engine.dp_size)]
        self.engine_load = [RankLoad()] * engine.dp_size
        for target, events in zip(self.targets, hello.cached, strict=True):
            self._router.add(
                target,
                engine.block_size,
                engine.blocks_per_rank,
                engine.cache_knowledge,
                needs_checkpoints=engine.needs_checkpoints,
                max_running=engine.max_running,
                peer_space=engine.peer_space,
                prefills_only=self.role == "prefill",
            )
            self._router.apply(target, events)
        self.state = "ready"

    def _on_disconnected(self) -> None:
        """Treat the worker as dead: drop its blocks from the router, and migrate its sequences."""
        if self._link is None:
            return
        self._link, self._max_output_delay_s = None, 0
        while self._cache_resets:
            self._cache_resets.pop().set_result("busy")
        crashed = self.state == "ready"
        if crashed:
            self.state = "unreachable"
        # This comes first, or a migrating sequence would try to pull its KV from this worker.
        self._router.drop(*self.targets)
        self.targets, self.engine_load = [], []
        for listener in list(self._streams.values()):
            listener.on_worker_lost(crashed=crashed)

    async def _receive_messages(self, link: _Link) -> None:
        while True:
            message = await link.receive()
            self._missed_checks = 0
            match message:
                case StepOutputs(outputs, isolation):
                    if isolation and isolation[0] in self._streams:
                        self._streams[isolation[0]].on_isolation_changed(isolation[1])
                    for output in outputs:
                        # A closed stream can still get outputs that were sent before its abort.
                        listener = self._streams.get(output.stream_id)
                        if listener:
                            listener.on_output(output)
                case CacheUpdate(dp_rank, events):
                    self._router.apply(self.targets[dp_rank], events)
                case Heartbeat(load, others, num_frontends):
                    self.engine_load = load
                    for target, rank, reserved in zip(self.targets, load, others, strict=True):
                        self._router.update_other_load(target, reserved, num_frontends)
                        rates = rank.prefill_tokens_per_s, rank.pull_tokens_per_s
                        self._router.update_rates(target, *rates)
                case EngineMetrics(families):
                    self._metrics = families
                    self._metrics_arrived.set()
                case CacheReset(outcome) if self._cache_resets:
                    self._cache_resets.popleft().set_result(outcome)
                case LinkRejected() as rejection:
                    raise rejection.to_error()
                case WorkerDraining():
                    self.state = "draining"
                    self.migrate_all()
                    self._check_drained()

    async def _detect_stall(self, stall_timeout_s: float) -> None:
        """Raise `LinkError` once the worker has sent nothing for `stall_timeout_s`."""
        # Count missed checks, not elapsed time: if this process is suspended, healthy workers must
        # not time out.
        self._missed_checks = 0
        while self._missed_checks < _CHECKS_PER_STALL_TIMEOUT:
            await asyncio.sleep(stall_timeout_s / _CHECKS_PER_STALL_TIMEOUT)
            self._missed_checks += 1
        raise LinkError(f"it was silent for {stall_timeout_s:g} s")

    def _check_drained(self) -> None:
        if self.state == "draining" and self._link and not self._streams:
            self._drained.set()
