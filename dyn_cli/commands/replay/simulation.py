"""A fleet on a virtual clock. Only time and the model are made up."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random
from typing import Protocol

from dyn_cli.backends.batching.scheduler import (
    BatchScheduler,
    SampledToken,
    ScheduledRequest,
    SchedulerConfig,
    TokenChunk,
)
from dyn_cli.backends.sim.timing import SimTiming
from dyn_cli.commands.replay.baseline import SCALES, DynamoRouter
from dyn_cli.commands.replay.trace import Trace
from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.request import Request, Sampling
from dyn_cli.core.routing import LoadReservation, RouteTarget
from dyn_cli.router.policy import POLICIES
from dyn_cli.router.router import KvRouter

_TOKEN = SampledToken([0])  # no prompt has this id


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulatedCluster:
    workers: int
    dp_size: int
    limits: SchedulerConfig
    context_length: int
    pace: SimTiming

    @property
    def targets(self) -> list[RouteTarget]:
        return [
            RouteTarget(f"worker-{n}", r) for n in range(self.workers) for r in range(self.dp_size)
        ]


@dataclass(slots=True)
class Tally:
    """What one run saw. Times are in seconds."""

    first_token_s: list[float] = field(default_factory=list)
    gaps_s: Counter[float] = field(default_factory=Counter)
    """Between a request's tokens, to a tenth of a millisecond."""
    requests: Counter[RouteTarget] = field(default_factory=Counter)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    rejected: int = 0
    busy_s: float = 0
    """Spent on prefill and context, over all ranks."""
    end_s: float = 0


class _Routing(Protocol):
    def apply(self, target: RouteTarget, events: Iterable[CacheEvent]) -> None: ...

    def route(self, token_ids: Sequence[int]) -> tuple[RouteTarget, LoadReservation]: ...


class _DynRouting:
    def __init__(self, policy: str, fleet: SimulatedCluster, random: Random) -> None:
        self._router, self._targets = KvRouter(POLICIES[policy], random), fleet.targets
        self.apply = self._router.apply
        for target in self._targets:
            self._router.add(target, fleet.limits.block_size, fleet.limits.num_blocks)

    def route(self, token_ids: Sequence[int]) -> tuple[RouteTarget, LoadReservation]:
        quote = self._router.choose(self._targets, token_ids)
        return quote.target, self._router.reserve(quote)


@dataclass(slots=True)
class _Open:
    reservation: LoadReservation
    last_s: float
    """When it arrived, or had its latest token."""


class Simulation:
    def __init__(self, fleet: SimulatedCluster, policy: str, seed: int = 0) -> None:
        self.tally = Tally()
        self._fleet = fleet
        self._routing: _Routing
        if policy in SCALES:
            size = fleet.limits.block_size
            self._routing = DynamoRouter(SCALES[policy], fleet.targets, size, Random(seed))
        else:
            self._routing = _DynRouting(policy, fleet, Random(seed))
        self._schedulers = {target: BatchScheduler(fleet.limits) for target in fleet.targets}
        self._stepping: set[RouteTarget] = set()
        self._open: dict[ScheduledRequest, _Open] = {}
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._now_s = 0.0

    def play(self, trace: Trace, speed: float) -> Tally:
        start_ms = trace.arrivals[0].timestamp
        for arrival in trace.arrivals:
            self.run_until((arrival.timestamp - start_ms) / 1000 / speed)
            if arrival.fits(self._fleet.context_length):
                self.submit(trace.token_ids(arrival), arrival.max_tokens)
            else:
                self.tally.rejected += 1
        self.run_until(float("inf"))
        return self.tally

    def run_until(self, time_s: float) -> None:
        while self._agenda and self._agenda[0][0] < time_s:
            self._now_s, _, action = heapq.heappop(self._agenda)
            self.tally.end_s = self._now_s
            action()
        self._now_s = time_s

    def submit(self, token_ids: list[int], max_tokens: int) -> ScheduledRequest:
        target, reservation = self._routing.route(token_ids)
        request = Request(id="", token_ids=token_ids, sampling=Sampling(max_tokens=max_tokens))
        self._open[job := ScheduledRequest(request, list(token_ids))] = _Open(
            reservation, self._now_s
        )
        self._schedulers[target].add(job)
        self.tally.requests[target] += 1
        if target not in self._stepping:
            self._stepping.add(target)
            self._after(0, partial(self._step, target, []))
        return job

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self._now_s + delay_s, next(self._order), action))

    def _step(self, target: RouteTarget, done: Sequence[TokenChunk]) -> None:
        """Ends one step and begins the next."""
        scheduler = self._schedulers[target]
        for chunk in done:
            if output := scheduler.complete(chunk, _TOKEN if chunk.samples else None):
                self._deliver(chunk.job, finished=output.finish is not None)
        if events := scheduler.pool.take_events():
            self._routing.apply(target, events)
        if chunks := scheduler.schedule():
            seconds = self._fleet.pace.step_s(chunks)
            self.tally.busy_s += seconds - self._fleet.pace.step_ms / 1000
            self._after(seconds, partial(self._step, target, chunks))
        else:
            self._stepping.remove(target)

    def _deliver(self, job: ScheduledRequest, *, finished: bool) -> None:
        request, tally = self._open[job], self.tally
        waited_s, request.last_s = self._now_s - request.last_s, self._now_s
        if job.generated == 1:
            request.reservation.prefilled()
            tally.first_token_s.append(waited_s)
            tally.prompt_tokens += len(job.request.token_ids)
            tally.cached_tokens += job.cached_tokens or 0
        else:
            tally.gaps_s[round(waited_s, 4)] += 1
        if finished:
            self._open.pop(job).reservation.release()
