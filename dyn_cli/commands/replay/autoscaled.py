"""The simulation of a cluster whose workers come and go by the launcher's autoscaling rule."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import count
from statistics import fmean

from dyn_cli.backends.batching.scheduler import BatchScheduler, ScheduledSequence
from dyn_cli.commands.replay.simulation import (
    ClusterSimulation,
    KvRouterAdapter,
    SimulatedCluster,
    SimulatedRequest,
    WaitingRequest,
)
from dyn_cli.commands.replay.trace import RequestTrace, TraceRequest
from dyn_cli.config.limits import AutoscalingSettings
from dyn_cli.core.routing import RouteTarget
from dyn_cli.core.scaling import PrefillMeter, WorkerRange
from dyn_cli.router.autoscaling import (
    SAMPLE_INTERVAL_S,
    DemandWindow,
    LoadSample,
    ScalingPolicy,
    WorkerCapacity,
    compute_wanted_workers,
)


@dataclass(frozen=True, slots=True)
class SimulatedAutoscaling:
    """The range of workers, the rule's settings, and the time that a worker takes to start."""

    limits: WorkerRange
    settings: AutoscalingSettings
    startup_s: float


class AutoscaledSimulation(ClusterSimulation):
    """A simulation that adds and drains workers. Like a server, it measures the prefill rate."""

    _router: KvRouterAdapter

    def __init__(
        self,
        trace: RequestTrace,
        cluster: SimulatedCluster,
        policy: str,
        autoscaling: SimulatedAutoscaling,
    ) -> None:
        super().__init__(trace, cluster, policy)
        delay_s = autoscaling.settings.scale_down_delay_s
        self._autoscaling = autoscaling
        self._window, self._policy = DemandWindow(delay_s, 0), ScalingPolicy(delay_s)
        self._meters: defaultdict[RouteTarget, PrefillMeter] = defaultdict(PrefillMeter)
        self._sent_prefill_tokens = 0
        # Workers are known by their index, and each list is in the order of their starts.
        self._ready = list(range(cluster.workers))
        self._starting: list[int] = []
        self._draining: list[int] = []
        self._indexes = count(cluster.workers)
        self._has_arrivals = True
        self._call_later(0, self._scale)

    def _finish(self) -> None:
        self._has_arrivals = False
        self._run_until(math.inf)

    def _scale(self) -> None:
        """Take one sample of the load, and start or stop workers as the rule says."""
        stats, autoscaling = self._stats, self._autoscaling
        if not (self._has_arrivals or self._running or self._held):
            self._events.clear()  # The workers that are still starting have nothing to do.
            return
        self._window.add(self._now_s, self._take_sample())
        demand = self._window.compute_demand(self._measure_capacity())
        wanted = compute_wanted_workers(demand, autoscaling.settings.target_utilization)
        target = self._policy.decide(
            self._now_s, wanted, autoscaling.limits, autoscaling.startup_s, demand.backlog
        )
        missing = target - len(self._ready) - len(self._starting)
        for _ in range(missing):
            self._starting.append(next(self._indexes))
            self._call_later(autoscaling.startup_s, partial(self._make_ready, self._starting[-1]))
        for _ in range(-missing):
            self._remove_newest()
        ranks = self._cluster.list_ranks
        self._draining = [i for i in self._draining if not self._busy_targets.isdisjoint(ranks(i))]
        stats.scaling_changes += bool(missing)
        stats.peak_workers = max(stats.peak_workers, target)
        stats.worker_s += (target + len(self._draining)) * SAMPLE_INTERVAL_S
        self._call_later(SAMPLE_INTERVAL_S, self._scale)

    def _take_sample(self) -> LoadSample:
        running = [seq for seq in self._running if seq.num_generated]
        return LoadSample(
            sent_prefill_tokens=self._sent_prefill_tokens,
            running_requests=len(running),
            running_tokens=sum(len(seq.request.token_ids) + seq.num_generated for seq in running),
            waiting_requests=len(self._running) - len(running) + len(self._held),
            waiting_tokens=sum(each.reservation.prefill_tokens for each in self._running.values())
            + sum(each.entry.input_length for each in self._held),
        )

    def _measure_capacity(self) -> WorkerCapacity:
        config, dp_size = self._cluster.scheduler_config, self._cluster.dp_size
        rates = [meter.tokens_per_s for meter in self._meters.values() if meter.tokens_per_s]
        return WorkerCapacity(
            fmean(rates or [0]) * dp_size,
            config.num_blocks * config.block_size * dp_size,
            config.max_num_seqs * dp_size,
        )

    def _make_ready(self, index: int) -> None:
        if index not in self._starting:
            return  # Its start was cancelled.
        self._starting.remove(index)
        self._ready.append(index)
        for target in self._cluster.list_ranks(index):
            self._schedulers[target] = BatchScheduler(self._cluster.scheduler_config)
            self._router.add(target)
        self._reroute_queued(list(self._schedulers))

    def _remove_newest(self) -> None:
        if self._starting:
            self._starting.pop()
            return
        self._draining.append(self._ready.pop())
        ranks = self._cluster.list_ranks(self._draining[-1])
        for target in ranks:
            self._router.stop_routing_to(target)
        self._reroute_queued(ranks)

    def _reroute_queued(self, targets: list[RouteTarget]) -> None:
        """Take back the requests that wait in these ranks' queues, as a frontend does."""
        recalled = []
        for scheduler in map(self._schedulers.__getitem__, targets):
            for seq in [seq for seq in scheduler.waiting if not seq.num_generated]:
                scheduler.remove(seq)
                request = self._running.pop(seq)
                self._sent_prefill_tokens -= request.reservation.prefill_tokens
                request.reservation.release()
                self._end_prefill(request, 0)
                recalled.append(WaitingRequest(request.entry, request.last_event_s))
        self._held.extendleft(sorted(recalled, key=lambda each: each.arrived_at_s, reverse=True))
        self._submit_held()

    def _submit(self, entry: TraceRequest, arrived_at_s: float) -> SimulatedRequest:
        request = super()._submit(entry, arrived_at_s)
        self._sent_prefill_tokens += request.reservation.prefill_tokens
        if entry.input_length >= PrefillMeter.MIN_TOKENS:
            self._meters[request.target].begin(self._now_s)
        return request

    def _record_token(self, seq: ScheduledSequence, *, is_last: bool) -> None:
        if seq.num_generated == 1:
            request = self._running[seq]
            self._end_prefill(request, request.entry.input_length - (seq.cached_tokens or 0))
        super()._record_token(seq, is_last=is_last)

    def _end_prefill(self, request: SimulatedRequest, computed_tokens: int) -> None:
        if request.entry.input_length >= PrefillMeter.MIN_TOKENS:
            self._meters[request.target].end(self._now_s, computed_tokens)
