"""A discrete-event simulation of a cluster of workers.

The router, the batch scheduler and the block pool are the real ones. Only the clock and the model
are simulated.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random
from typing import NamedTuple, Protocol

from dyn_cli.backends.batching.scheduler import (
    BatchScheduler,
    SampledToken,
    ScheduledSequence,
    SchedulerConfig,
    TokenChunk,
)
from dyn_cli.backends.sim.timing import SimTiming
from dyn_cli.commands.replay.baseline import DYNAMO_PREFILL_WEIGHTS, DynamoRouter
from dyn_cli.commands.replay.trace import RequestTrace, TraceRequest
from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.request import Request, Sampling
from dyn_cli.core.routing import LoadReservation, RouteTarget
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter

_OUTPUT_TOKEN = SampledToken([0])  # no prompt has this id, so outputs never match a later prompt


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulatedCluster:
    """The size of the cluster, and the capacity and speed of each of its identical ranks."""

    workers: int
    """The number of workers at the start."""
    dp_size: int
    scheduler_config: SchedulerConfig
    context_length: int
    timing: SimTiming

    @property
    def targets(self) -> list[RouteTarget]:
        return [target for index in range(self.workers) for target in self.list_ranks(index)]

    def list_ranks(self, worker_index: int) -> list[RouteTarget]:
        return [RouteTarget(f"worker-{worker_index}", rank) for rank in range(self.dp_size)]


@dataclass(slots=True)
class SimulationStats:
    """The measurements of one simulation. Times are virtual seconds."""

    first_token_s: list[float] = field(default_factory=list)
    inter_token_s: Counter[float] = field(default_factory=Counter)
    """A histogram of the gaps between a request's tokens, in buckets of 0.1 ms."""
    requests_by_target: Counter[RouteTarget] = field(default_factory=Counter)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    rejected: int = 0
    busy_s: float = 0
    """The time that all ranks together spent on prefill and attention, without fixed step costs."""
    duration_s: float = 0
    worker_s: float = 0
    """Under autoscaling, the time that all workers together existed, including their starts."""
    peak_workers: int = 0
    scaling_changes: int = 0


class _ReplayRouter(Protocol):
    """The interface that dyn's router and the Dynamo baseline present to the simulation."""

    def apply_events(self, target: RouteTarget, events: Iterable[CacheEvent]) -> None: ...

    def route(self, token_ids: Sequence[int]) -> tuple[RouteTarget, LoadReservation]: ...

    def has_room(self) -> bool:
        """Return whether to route the next request now, rather than to hold it."""


class KvRouterAdapter:
    """dyn's own router as a `_ReplayRouter`."""

    def __init__(
        self, router: KvRouter, config: SchedulerConfig, targets: list[RouteTarget]
    ) -> None:
        self._router = router
        self._config = config
        self._targets = targets

    def add(self, target: RouteTarget) -> None:
        config = self._config
        self._targets.append(target)
        self._router.add(
            target, config.block_size, config.num_blocks, max_running=config.max_num_seqs
        )

    def stop_routing_to(self, target: RouteTarget) -> None:
        self._targets.remove(target)

    def has_room(self) -> bool:
        return self._router.has_room(self._targets)

    def apply_events(self, target: RouteTarget, events: Iterable[CacheEvent]) -> None:
        self._router.apply(target, events)

    def route(self, token_ids: Sequence[int]) -> tuple[RouteTarget, LoadReservation]:
        candidate = self._router.choose(self._targets, token_ids)
        return candidate.target, self._router.reserve(candidate)


class WaitingRequest(NamedTuple):
    """A request that has arrived, and that is on no worker."""

    entry: TraceRequest
    arrived_at_s: float


@dataclass(slots=True)
class SimulatedRequest:
    """The frontend's state for a request that is on a worker."""

    entry: TraceRequest
    target: RouteTarget
    reservation: LoadReservation
    last_event_s: float
    """The time of the request's latest token, or of its arrival."""


class ClusterSimulation:
    """One run of a trace on a simulated cluster, under one routing policy."""

    def __init__(
        self, trace: RequestTrace, cluster: SimulatedCluster, policy: str, seed: int = 0
    ) -> None:
        self._stats = SimulationStats(peak_workers=cluster.workers)
        self._trace = trace
        self._cluster = cluster
        self._router = _build_router(policy, cluster, Random(seed))
        self._schedulers = {t: BatchScheduler(cluster.scheduler_config) for t in cluster.targets}
        self._held: deque[WaitingRequest] = deque()
        self._busy_targets: set[RouteTarget] = set()
        self._running: dict[ScheduledSequence, SimulatedRequest] = {}
        # A heap of (time, serial number, action). The number keeps simultaneous events in order.
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial_numbers = count()
        self._now_s = 0.0

    def run(self, speed: float) -> SimulationStats:
        """Submit each request at its time, divided by `speed`, and run until all have finished."""
        first_ms = self._trace.requests[0].timestamp
        for request in self._trace.requests:
            self._run_until((request.timestamp - first_ms) / 1000 / speed)
            if request.fits_in(self._cluster.context_length):
                self._held.append(WaitingRequest(request, self._now_s))
                self._submit_held()
            else:
                self._stats.rejected += 1
        self._finish()
        return self._stats

    def _finish(self) -> None:
        self._run_until(math.inf)

    def _run_until(self, time_s: float) -> None:
        while self._events and self._events[0][0] < time_s:
            self._now_s, _, action = heapq.heappop(self._events)
            self._stats.duration_s = self._now_s
            action()
        self._now_s = time_s

    def _call_later(self, delay_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now_s + delay_s, next(self._serial_numbers), action))

    def _submit_held(self) -> None:
        while self._held and self._router.has_room():
            self._submit(*self._held.popleft())

    def _submit(self, entry: TraceRequest, arrived_at_s: float) -> SimulatedRequest:
        seq = build_sequence(self._trace.build_token_ids(entry), entry.max_tokens)
        target, reservation = self._router.route(seq.request.token_ids)
        self._running[seq] = SimulatedRequest(entry, target, reservation, arrived_at_s)
        self._enqueue(target, seq)
        return self._running[seq]

    def _enqueue(self, target: RouteTarget, seq: ScheduledSequence) -> None:
        self._schedulers[target].add(seq)
        self._stats.requests_by_target[target] += 1
        self._wake(target)

    def _wake(self, target: RouteTarget) -> None:
        if target not in self._busy_targets:
            self._busy_targets.add(target)
            self._call_later(0, partial(self._step, target, []))

    def _step(self, target: RouteTarget, computed: Sequence[TokenChunk]) -> None:
        """Complete the engine step that computed these chunks, and schedule the rank's next one."""
        scheduler = self._schedulers[target]
        for chunk in computed:
            output = scheduler.complete(chunk, _OUTPUT_TOKEN if chunk.needs_sampling else None)
            if output:
                self._record_token(chunk.seq, is_last=output.finish is not None)
        events = scheduler.pool.take_events()
        if events:
            self._router.apply_events(target, events)
        chunks = scheduler.schedule()
        if self._held:  # a frontend learns of the room only after the next step has begun
            self._call_later(0, self._submit_held)
        if not chunks:
            self._busy_targets.remove(target)
            return
        timing = self._cluster.timing
        step_s = timing.compute_step_s(chunks)
        self._stats.busy_s += step_s - timing.step_ms / 1000
        self._call_later(step_s, partial(self._step, target, chunks))

    def _record_token(self, seq: ScheduledSequence, *, is_last: bool) -> None:
        request, stats = self._running[seq], self._stats
        latency_s = self._now_s - request.last_event_s
        request.last_event_s = self._now_s
        if seq.num_generated == 1:
            request.reservation.finish_prefill()
            stats.first_token_s.append(latency_s)
            stats.prompt_tokens += len(seq.request.token_ids)
            stats.cached_tokens += seq.cached_tokens or 0
        else:
            stats.inter_token_s[round(latency_s, 4)] += 1
        if is_last:
            self._running.pop(seq).reservation.release()


def build_sequence(token_ids: list[int], max_tokens: int) -> ScheduledSequence:
    request = Request(id="", token_ids=token_ids, sampling=Sampling(max_tokens=max_tokens))
    return ScheduledSequence(request, list(token_ids))


def _build_router(policy: str, cluster: SimulatedCluster, random: Random) -> _ReplayRouter:
    if policy in DYNAMO_PREFILL_WEIGHTS:
        block_size = cluster.scheduler_config.block_size
        return DynamoRouter(DYNAMO_PREFILL_WEIGHTS[policy], cluster.targets, block_size, random)
    adapter = KvRouterAdapter(KvRouter(POLICIES[policy], random), cluster.scheduler_config, [])
    for target in cluster.targets:
        adapter.add(target)
    return adapter
