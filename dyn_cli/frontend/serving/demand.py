"""Measures one frontend's share of the load on a model, for autoscaling."""

import time
from statistics import fmean

from msgspec.structs import replace

from dyn_cli.config.limits import AutoscalingSettings
from dyn_cli.core.scaling import ModelDemand
from dyn_cli.frontend.serving.dispatcher import RequestDispatcher
from dyn_cli.router.autoscaling import DemandWindow, LoadSample, WorkerCapacity


class DemandMeter:
    """Samples a dispatcher's sequences, and compares them with what a worker can do."""

    def __init__(self, dispatcher: RequestDispatcher, settings: AutoscalingSettings) -> None:
        self.capacity = WorkerCapacity()
        """The mean of the ready workers, or of the last ones while there are none."""
        self._dispatcher = dispatcher
        self._window = DemandWindow(settings.scale_down_delay_s, time.monotonic())

    def take_sample(self) -> None:
        dispatcher = self._dispatcher
        running = [work for work in dispatcher.running if work.attempt and work.attempt.num_outputs]
        unplaced = [*dispatcher.held, *dispatcher.waiting]
        attempts = filter(None, (work.attempt for work in dispatcher.running))
        sample = LoadSample(
            sent_prefill_tokens=dispatcher.sent_prefill_tokens,
            running_requests=len(running),
            running_tokens=sum(work.num_tokens for work in running),
            waiting_requests=len(dispatcher.running) - len(running) + len(unplaced),
            waiting_tokens=sum(attempt.reservation.prefill_tokens for attempt in attempts)
            + sum(work.num_tokens for work in unplaced),
        )
        self._window.add(time.monotonic(), sample)
        self._update_capacity()

    def compute_demand(self) -> ModelDemand:
        dispatcher, now = self._dispatcher, time.monotonic()
        num_open = len(dispatcher.running) + len(dispatcher.held) + len(dispatcher.waiting)
        if num_open:
            dispatcher.last_active_at = now
        demand = self._window.compute_demand(self.capacity)
        return replace(demand, open_requests=num_open, idle_s=now - dispatcher.last_active_at)

    def _update_capacity(self) -> None:
        workers = [w for w in self._dispatcher.model.workers.values() if w.state == "ready"]
        engines = [worker.engine for worker in workers if worker.engine]
        if not engines:
            return
        loads = (load for worker in workers for load in worker.engine_load)
        rates = [load.prefill_tokens_per_s for load in loads if load.prefill_tokens_per_s]
        ranks = fmean(engine.dp_size for engine in engines)
        self.capacity = WorkerCapacity(
            fmean(rates) * ranks if rates else self.capacity.prefill_tokens_per_s,
            round(fmean(e.dp_size * e.blocks_per_rank * e.block_size for e in engines))
            if engines[0].task == "generate"
            else 0,
            round(fmean(e.dp_size * (e.max_running or 0) for e in engines)),
        )
