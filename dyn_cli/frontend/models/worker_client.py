"""The frontend's view of one worker, and its link to it."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from dyn_cli.core.engine import EngineInfo, RankLoad
from dyn_cli.core.errors import LinkError, ServiceUnavailable
from dyn_cli.core.metrics import MetricFamily
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Delta, Request
from dyn_cli.core.routing import RouteTarget
from dyn_cli.core.tasks import wait_first
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.link import (
    PROTOCOL_VERSION,
    AbortRequest,
    CacheUpdate,
    EngineMetrics,
    GenerateRequest,
    Heartbeat,
    LinkRejected,
    MetricsRequest,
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

Dial = Callable[[], Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]]]

_REDIAL_S = 0.5
_STALL_CHECKS = 10
_METRICS_S = 1


@dataclass(slots=True)
class RankCounters:
    """What one rank has done for this frontend."""

    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_seconds: float = 0


class Stream(Protocol):
    """The frontend's end of a sequence on a link."""

    def deliver(self, output: SequenceOutput) -> None: ...

    def leave_if_easy(self) -> None:
        """Its worker is draining."""

    def survive(self, *, crashed: bool) -> None:
        """Its worker is gone."""


class WorkerClient:
    def __init__(
        self, worker_id: str, card: ModelCard, router: KvRouter, on_ready: Callable[[], None]
    ) -> None:
        self._on_ready = on_ready
        self.id = worker_id
        self.state: WorkerState = "starting"
        self.restarts = 0
        self.is_listed = True
        self.pool = ""
        self.tallies: defaultdict[int, RankCounters] = defaultdict(RankCounters)
        self.pid: int | None = None
        self.engine: EngineInfo | None = None
        self.targets: list[RouteTarget] = []
        self.engine_load: list[RankLoad] = []
        self._card = card
        self._router = router
        self._channel: MessageChannel[ToFrontend, ToWorker] | None = None
        self._streams: dict[int, Stream] = {}
        self._numbers = count()
        self._drained = asyncio.Event()
        self._silent_checks = 0
        self._is_known_down = False
        self._metrics: list[MetricFamily] = []
        self._has_metrics = asyncio.Event()

    def open(
        self, stream: Stream, request: Request, prefill_tokens: int, sent: Delta | None = None
    ) -> int:
        """Only while `ready`. The caller must `close` the stream, however it ends."""
        assert self._channel is not None
        number = next(self._numbers)
        self._channel.send(GenerateRequest(number, request, prefill_tokens, sent))
        self._streams[number] = stream
        return number

    def close(self, number: int, *, finished: bool) -> None:
        if self._streams.pop(number, None) and not finished and self._channel:
            self._channel.send(AbortRequest(number))
        self._check_drained()

    def fail_streams(self, reason: str) -> None:
        for number, stream in list(self._streams.items()):
            stream.deliver(SequenceOutput.failed(number, ServiceUnavailable(reason)))

    async def engine_metrics(self) -> list[MetricFamily]:
        """The last ones, if it is slow to answer."""
        if self._channel is None:
            return []
        self._has_metrics.clear()
        self._channel.send(MetricsRequest())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_metrics.wait(), _METRICS_S)
        return self._metrics

    def evacuate(self) -> None:
        for stream in list(self._streams.values()) if self.state == "draining" else ():
            stream.leave_if_easy()

    async def maintain(self, dial: Dial, stall_timeout_s: float) -> None:
        """Keeps the link up until cancelled, or until the worker has drained or left."""
        while self.is_listed:
            try:
                await wait_first(self._converse(dial), self._watch(stall_timeout_s))
                return
            except (LinkError, OSError) as error:
                if not self._is_known_down:
                    log.warning("The link to %s is down: %s.", self.id, str(error) or "no answer")
                self.state, self._is_known_down = "unreachable", True
            await asyncio.sleep(_REDIAL_S)

    async def _converse(self, dial: Dial) -> None:
        channel: MessageChannel[ToFrontend, ToWorker]
        channel = MessageChannel(*await dial(), ToFrontend)
        try:
            self._join(channel, await channel.receive())
            self._on_ready()
            await wait_first(self._listen(channel), self._drained.wait())
        finally:
            self._leave()
            await channel.close()

    def _join(self, channel: MessageChannel[ToFrontend, ToWorker], hello: ToFrontend) -> None:
        if not isinstance(hello, WorkerHello) or hello.protocol_version != PROTOCOL_VERSION:
            raise LinkError("it runs another version of dyn")
        if hello.worker != self.id:  # one that died is listed until its lease ends
            raise LinkError("another worker has its address now")
        if hello.card.tokenizer_digest != self._card.tokenizer_digest:
            raise LinkError("it has another tokenizer")
        if self.state == "unreachable":
            log.info("The link to %s is up again.", self.id)
        self._is_known_down = False
        self._drained.clear()
        self._channel, self.pid, self.engine = channel, hello.pid, hello.engine
        self.targets = [RouteTarget(self.id, rank) for rank in range(hello.engine.dp_size)]
        self.engine_load = [RankLoad()] * hello.engine.dp_size
        engine = hello.engine
        for target, events in zip(self.targets, hello.cached, strict=True):
            self._router.add(
                target,
                engine.block_size,
                engine.blocks_per_rank,
                engine.cache_knowledge,
                needs_checkpoints=engine.needs_checkpoints,
            )
            self._router.apply(target, events)
        self.state = "ready"

    def _leave(self) -> None:
        """A lost link is a dead worker: its blocks leave the index and its requests move."""
        if self._channel is not None:
            self._channel = None
            if crashed := self.state == "ready":
                self.state = "unreachable"
            for stream in list(self._streams.values()):
                stream.survive(crashed=crashed)
            self._router.drop(*self.targets)
            self.targets, self.engine_load = [], []

    async def _listen(self, channel: MessageChannel[ToFrontend, ToWorker]) -> None:
        while True:
            message = await channel.receive()
            self._silent_checks = 0
            match message:
                case StepOutputs(outputs):
                    for output in outputs:
                        # An abort and the outputs before it cross on the wire.
                        if stream := self._streams.get(output.stream):
                            stream.deliver(output)
                case CacheUpdate(dp_rank, events):
                    self._router.apply(self.targets[dp_rank], events)
                case Heartbeat(load, others, frontends):
                    self.engine_load = load
                    for target, booked in zip(self.targets, others, strict=True):
                        self._router.report_others(target, booked, frontends)
                case EngineMetrics(families):
                    self._metrics = families
                    self._has_metrics.set()
                case LinkRejected() as refusal:
                    raise refusal.error()
                case WorkerDraining():
                    self.state = "draining"
                    self.evacuate()
                    self._check_drained()

    async def _watch(self, stall_timeout_s: float) -> None:
        # Counts checks and not seconds, so that a pause of this process condemns no worker.
        self._silent_checks = 0
        while self._silent_checks < _STALL_CHECKS:
            await asyncio.sleep(stall_timeout_s / _STALL_CHECKS)
            self._silent_checks += 1
        raise LinkError(f"it was silent for {stall_timeout_s:g} s")

    def _check_drained(self) -> None:
        if self.state == "draining" and self._channel and not self._streams:
            self._drained.set()
