"""The autoscaling rule. It has no clock and no I/O, so the launcher and `dyn replay` share it."""

import math
from collections import deque
from statistics import fmean
from typing import NamedTuple

from dyn_cli.core.scaling import ModelDemand, WorkerRange

SAMPLE_INTERVAL_S = 1
_MAX_WINDOW_S = 20
_WINDOWS_PER_DELAY = 4
_BACKLOG_S = 60  # the time in which added workers should clear the prompts that wait
_BACKLOG_BATCHES = 4  # the same for requests that wait for a place in a batch
_BACKLOG_DELAY_S = 10  # the scale-down delay of the workers that only a backlog needed


class LoadSample(NamedTuple):
    """One frontend's load on a model at one moment."""

    sent_prefill_tokens: int = 0
    """The uncached prompt tokens that have been sent to workers, since the start."""
    running_requests: int = 0
    running_tokens: int = 0
    waiting_requests: int = 0
    """The requests that have no output yet, wherever they wait."""
    waiting_tokens: int = 0


class WorkerCapacity(NamedTuple):
    """What one worker can do, with all of its ranks. A term whose capacity is 0 is left out."""

    prefill_tokens_per_s: float = 0
    kv_tokens: int = 0
    max_running: int = 0


class DemandWindow:
    """Turns the most recent samples into a `ModelDemand`."""

    def __init__(self, scale_down_delay_s: float, now_s: float) -> None:
        self._length_s = min(_MAX_WINDOW_S, scale_down_delay_s / _WINDOWS_PER_DELAY)
        self._samples = deque([(now_s, LoadSample())])

    def add(self, now_s: float, sample: LoadSample) -> None:
        self._samples.append((now_s, sample))
        while len(self._samples) > 2 and self._samples[1][0] <= now_s - self._length_s:
            self._samples.popleft()

    def compute_demand(self, capacity: WorkerCapacity) -> ModelDemand:
        (start_s, first), (end_s, last) = self._samples[0], self._samples[-1]
        samples = [sample for _, sample in self._samples]
        rate, kv_tokens, max_running = (limit or math.inf for limit in capacity)
        sent_tokens = max(0, last.sent_prefill_tokens - first.sent_prefill_tokens)
        return ModelDemand(
            prefill=sent_tokens / max(end_s - start_s, self._length_s, SAMPLE_INTERVAL_S) / rate,
            memory=fmean(sample.running_tokens for sample in samples) / kv_tokens,
            sequences=fmean(sample.running_requests for sample in samples) / max_running,
            backlog=max(
                last.waiting_tokens / rate / _BACKLOG_S,
                last.waiting_requests / max_running / _BACKLOG_BATCHES,
            ),
        )


def compute_wanted_workers(demand: ModelDemand, target_utilization: float) -> float:
    """Return the total that the load needs. It does not depend on how many workers there are."""
    return (
        max(demand.prefill, demand.memory, demand.sequences) / target_utilization + demand.backlog
    )


def describe_demand(demand: ModelDemand) -> str:
    """Return the reason for a number of workers, such as `prefill needs 3.2 workers`."""
    terms = {"prefill": demand.prefill, "KV memory": demand.memory, "decoding": demand.sequences}
    name = max(terms, key=terms.__getitem__)
    backlog = f", and the backlog {demand.backlog:.1f}" if demand.backlog >= 0.05 else ""
    return f"{name} needs {terms[name]:.1f} workers{backlog}"


class _RecentPeak:
    """The highest number of workers that was wanted within some time."""

    def __init__(self) -> None:
        self._peaks: deque[tuple[float, int]] = deque()  # times, with falling numbers of workers

    def update(self, now_s: float, wanted: float, delay_s: float) -> int:
        count, peaks = math.ceil(round(wanted, 6)), self._peaks
        while peaks and peaks[-1][1] <= count:
            peaks.pop()
        peaks.append((now_s, count))
        while peaks[0][0] < now_s - delay_s:
            peaks.popleft()
        return peaks[0][1]


class ScalingPolicy:
    """Scales one pool up at once, and down only to the most that it has recently wanted."""

    def __init__(self, scale_down_delay_s: float) -> None:
        self._delay_s = scale_down_delay_s
        self._steady_peak, self._total_peak = _RecentPeak(), _RecentPeak()

    def decide(
        self, now_s: float, wanted: float, limits: WorkerRange, startup_s: float, backlog: float = 0
    ) -> int:
        """Return the number of workers, of which starting ones are part. It is at least 1.

        `backlog` is the part of `wanted` that clears a queue. A load may return, but a queue that
        has been cleared does not, so its workers go sooner.
        """
        delay_s = max(self._delay_s, 2 * startup_s)  # A slow starter is worth keeping for longer.
        steady = self._steady_peak.update(now_s, wanted - backlog, delay_s)
        total = self._total_peak.update(now_s, wanted, min(delay_s, _BACKLOG_DELAY_S))
        return min(max(steady, total, limits.low, 1), limits.high)
