"""What a frontend counts of its requests: once for each, never for a token."""

import time
from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram

from dyn_cli.core.metrics import MetricFamily, convert_metric_families
from dyn_cli.frontend.serving.generation import Generation

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def tokens(kind: str, summary: str) -> Callable[[str], Counter]:
            counter = Counter(f"dyn_{kind}_tokens", summary, ["model"], registry=registry)
            return cache(counter.labels)  # `labels` itself takes longer than the counting

        def seconds(name: str, summary: str) -> Callable[[str], Histogram]:
            histogram = Histogram(name, summary, ["model"], registry=registry, buckets=_SECONDS)
            return cache(histogram.labels)

        requests = Counter(
            "dyn_requests", "Requests by how they ended.", ["route", "status"], registry=registry
        )
        self._requests = cache(requests.labels)
        self._prompt_tokens = tokens("prompt", "Prompt tokens.")
        self._cached_tokens = tokens("cached", "Prompt tokens that engines found in their caches.")
        self._completion_tokens = tokens("completion", "Generated tokens.")
        self._first_token = seconds("dyn_time_to_first_token_seconds", "Arrival to first output.")
        self._duration = seconds("dyn_request_duration_seconds", "Arrival to last output.")

    def count_request(self, route: str, status: int) -> None:
        self._requests(route, status).inc()

    def observe(self, generation: Generation, arrived_at: float) -> None:
        if generation.first_output_at is None:
            return
        model, usage = generation.model.card.name, generation.usage
        self._prompt_tokens(model).inc(usage.prompt_tokens)
        self._cached_tokens(model).inc(usage.cached_tokens)
        self._completion_tokens(model).inc(usage.completion_tokens)
        self._first_token(model).observe(generation.first_output_at - arrived_at)
        self._duration(model).observe(time.monotonic() - arrived_at)

    def families(self) -> list[MetricFamily]:
        return convert_metric_families(self._registry.collect())
