"""Measures one frontend's share of the load on a model, for autoscaling."""

import time
from statistics import fmean

from msgspec.structs import replace

from dyn_cli.config.limits import AutoscalingSettings
from dyn_cli.core.scaling import ModelDemand
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.frontend.serving.dispatcher import RequestDispatcher
from dyn_cli.router.autoscaling import DemandWindow, LoadSample, WorkerCapacity


class DemandMeter:
    """Samples a dispatcher's sequences, and compares them with what a worker can do.

    Prefill workers have a demand of their own, so that each role scales by itself.
    """

    def __init__(self, dispatcher: RequestDispatcher, settings: AutoscalingSettings) -> None:
        self.capacity = WorkerCapacity()
        """The mean of the ready workers, or of the last ones while there are none."""
        self._prefill_capacity = WorkerCapacity()
        self._dispatcher = dispatcher
        self._window = DemandWindow(settings.scale_down_delay_s, time.monotonic())
        self._prefill_window = DemandWindow(settings.scale_down_delay_s, time.monotonic())

    def take_sample(self) -> None:
        dispatcher, now = self._dispatcher, time.monotonic()
        running = [work for work in dispatcher.running if work.attempt and work.attempt.num_outputs]
        unplaced = [*dispatcher.held, *dispatcher.waiting]
        attempts = [work.attempt for work in dispatcher.running if work.attempt]
        legs = [attempt.prefill for attempt in attempts if attempt.prefill]
        sample = LoadSample(
            sent_prefill_tokens=dispatcher.sent_prefill_tokens,
            running_requests=len(running),
            running_tokens=sum(work.num_tokens for work in running),
            waiting_requests=len(attempts) - len(running) - len(legs) + len(unplaced),
            waiting_tokens=sum(attempt.reservation.prefill_tokens for attempt in attempts)
            + sum(work.num_tokens for work in unplaced),
        )
        self._window.add(now, sample)
        prefill_sample = LoadSample(
            sent_prefill_tokens=dispatcher.split_planner.prefill_tokens,
            waiting_tokens=sum(leg.reservation.prefill_tokens for leg in legs),
        )
        self._prefill_window.add(now, prefill_sample)
        model = dispatcher.model
        self.capacity = _measure_capacity(model.roster.generating, self.capacity)
        self._prefill_capacity = _measure_capacity(model.roster.prefilling, self._prefill_capacity)

    def compute_demand(self) -> ModelDemand:
        return self._add_activity(self._window.compute_demand(self.capacity))

    def compute_prefill_demand(self) -> ModelDemand:
        rate = self._prefill_capacity.prefill_tokens_per_s or self.capacity.prefill_tokens_per_s
        return self._add_activity(self._prefill_window.compute_demand(WorkerCapacity(rate)))

    def _add_activity(self, demand: ModelDemand) -> ModelDemand:
        dispatcher, now = self._dispatcher, time.monotonic()
        num_open = len(dispatcher.running) + len(dispatcher.held) + len(dispatcher.waiting)
        if num_open:
            dispatcher.last_active_at = now
        return replace(demand, open_requests=num_open, idle_s=now - dispatcher.last_active_at)


def _measure_capacity(workers: list[WorkerClient], previous: WorkerCapacity) -> WorkerCapacity:
    workers = [worker for worker in workers if worker.state == "ready"]
    engines = [worker.engine for worker in workers if worker.engine]
    if not engines:
        return previous
    loads = (load for worker in workers for load in worker.engine_load)
    rates = [load.prefill_tokens_per_s for load in loads if load.prefill_tokens_per_s]
    ranks = fmean(engine.dp_size for engine in engines)
    return WorkerCapacity(
        fmean(rates) * ranks if rates else previous.prefill_tokens_per_s,
        round(fmean(e.dp_size * e.blocks_per_rank * e.block_size for e in engines))
        if engines[0].task == "generate"
        else 0,
        round(fmean(e.dp_size * (e.max_running or 0) for e in engines)),
    )
