"""Prometheus metrics. They are updated once per request, never per token."""

import time
from collections.abc import Iterator, Mapping
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dyn_cli.frontend.fleet import Fleet
from dyn_cli.frontend.generation import Generation
from dyn_cli.frontend.status import worker_statuses

_Kind = type[CounterMetricFamily | GaugeMetricFamily]
_Labels = TypeVar("_Labels", bound=tuple[str, ...])
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_RANK_GAUGES = {
    "active_requests": "Sequences that the router has sent to a rank and not seen finish.",
    "cached_blocks": "Blocks that the router knows a rank to hold.",
    "host_blocks": "The same in host memory.",
    "disk_blocks": "The same on disk.",
    "cache_drift": "1 while a rank's cached tokens are not what the router expects.",
    "capacity_blocks": "Blocks that a rank's cache can hold.",
    "engine_running": "Sequences in a rank's batch, by the engine's own count.",
    "engine_waiting": "Sequences in a rank's queue, by the engine's own count.",
}
_RANK_COUNTERS = {
    "predicted_cached_tokens": "Prompt tokens that the router expected a rank to have cached.",
    "actual_cached_tokens": "Those that its engine found.",
    "unplaced_pages": "Pages in a rank's cache events that could not be put into the index.",
}
_SPECULATION: dict[str, tuple[_Kind, str]] = {
    "drafts": (CounterMetricFamily, "Steps that verified a draft."),
    "drafted_tokens": (CounterMetricFamily, "Tokens in those drafts."),
    "accepted_tokens": (CounterMetricFamily, "Drafted tokens that the model kept."),
    "mean_acceptance_length": (GaugeMetricFamily, "Tokens per such step, since the start."),
}
_TIERS: dict[str, tuple[_Kind, str]] = {
    "capacity_blocks": (GaugeMetricFamily, "Blocks that the tier can hold."),
    "loaded_blocks": (CounterMetricFamily, "Hits: blocks that left the tier towards the engine."),
    "loaded_bytes": (CounterMetricFamily, "Their bytes."),
    "load_seconds": (CounterMetricFamily, "The time that they took."),
    "saved_blocks": (CounterMetricFamily, "Blocks that were saved to the tier."),
    "saved_bytes": (CounterMetricFamily, "Their bytes."),
    "save_seconds": (CounterMetricFamily, "The time that they took."),
    "dropped_blocks": (
        CounterMetricFamily,
        "Blocks that were not saved, for want of room or time.",
    ),
    "errors": (CounterMetricFamily, "Failed reads and writes, and damaged blocks."),
}


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_FleetCollector(fleet))

        def tokens(kind: str, summary: str) -> Counter:
            return Counter(f"dyn_{kind}_tokens", summary, ["model"], registry=registry)

        def seconds(name: str, summary: str) -> Histogram:
            return Histogram(name, summary, ["model"], registry=registry, buckets=_SECONDS)

        self._requests = Counter(
            "dyn_requests", "Requests by how they ended.", ["route", "status"], registry=registry
        )
        self._prompt_tokens = tokens("prompt", "Prompt tokens.")
        self._cached_tokens = tokens("cached", "Prompt tokens that engines found in their caches.")
        self._completion_tokens = tokens("completion", "Generated tokens.")
        self._first_token = seconds("dyn_time_to_first_token_seconds", "Arrival to first output.")
        self._duration = seconds("dyn_request_duration_seconds", "Arrival to last output.")

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def observe(self, generation: Generation, arrived_at: float) -> None:
        if generation.first_output_at is None:
            return
        model, usage = generation.model.card.name, generation.usage
        self._prompt_tokens.labels(model).inc(usage.prompt_tokens)
        self._cached_tokens.labels(model).inc(usage.cached_tokens)
        self._completion_tokens.labels(model).inc(usage.completion_tokens)
        self._first_token.labels(model).observe(generation.first_output_at - arrived_at)
        self._duration.labels(model).observe(time.monotonic() - arrived_at)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        workers = worker_statuses(self._fleet)
        ready = GaugeMetricFamily("dyn_worker_ready", "1 while it serves.", labels=["worker"])
        for worker in workers:
            ready.add_metric([worker.id], worker.state == "ready")
        yield ready
        restarts = CounterMetricFamily("dyn_worker_restarts", "New starts.", labels=["worker"])
        for worker in workers:
            restarts.add_metric([worker.id], worker.restarts)
        yield restarts
        yield GaugeMetricFamily("dyn_queued", "Answers yet to begin.", self._fleet.queue.length)
        moves = CounterMetricFamily("dyn_moves", "Answers that moved.", labels=["model", "cause"])
        for model in self._fleet.models:
            for cause, count in model.moves.items():
                moves.add_metric([model.card.name, cause], count)
        yield moves
        ranks = {(w.id, str(rank.dp_rank)): rank for w in workers for rank in w.ranks}
        for name, summary in _RANK_GAUGES.items():
            yield _by_rank(GaugeMetricFamily, "dyn", name, summary, ranks)
        for name, summary in _RANK_COUNTERS.items():
            yield _by_rank(CounterMetricFamily, "dyn", name, summary, ranks)
        speculating = {key: rank.speculation for key, rank in ranks.items() if rank.speculation}
        for name, (kind, summary) in _SPECULATION.items():
            yield _by_rank(kind, "dyn_spec", name, summary, speculating)
        tiers = {(*key, tier): s for key, rank in ranks.items() for tier, s in rank.tiers.items()}
        for name, (kind, summary) in _TIERS.items():
            yield _by_rank(kind, "dyn_tier", name, summary, tiers, "tier")


def _by_rank(
    kind: _Kind,
    prefix: str,
    name: str,
    summary: str,
    records: Mapping[_Labels, object],
    *more_labels: str,
) -> Metric:
    family = kind(f"{prefix}_{name}", summary, labels=["worker", "dp_rank", *more_labels])
    for labels, record in records.items():
        family.add_metric(labels, getattr(record, name))
    return family
