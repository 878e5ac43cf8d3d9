"""The Prometheus metrics that a frontend records about its requests."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from dyn_cli.core.metrics import MetricFamily, convert_metric_families
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.request import RequestContext
from dyn_cli.frontend.serving.token_gaps import GAP_BUCKETS_S, TokenGapHistogram

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class _TokenGapCollector(Collector):
    """Presents each model's `TokenGapHistogram` to Prometheus."""

    def __init__(self) -> None:
        self.by_model: defaultdict[str, TokenGapHistogram] = defaultdict(TokenGapHistogram)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(
            "dyn_inter_token_latency_seconds",
            "Seconds between a sequence's tokens, as they reach the frontend. Tokens that arrive "
            "together share the time since the one before them.",
            labels=["model"],
        )
        bounds = [*(str(float(bound)) for bound in GAP_BUCKETS_S), "+Inf"]
        for model, gaps in self.by_model.items():
            buckets = list(zip(bounds, accumulate(gaps.counts), strict=True))
            family.add_metric([model], buckets, gaps.total_s)
        yield family


class RequestMetrics:
    """Counters and histograms. All but the inter-token latency are updated once per request.

    Each metric's `labels` method is cached, because the look-up costs more than the update.
    """

    def __init__(self, on_finished: Callable[[Generation], None] | None = None) -> None:
        """`on_finished` also gets each generation that has produced output."""
        self._on_finished = on_finished
        self._registry = CollectorRegistry()
        self._requests = self._add_counter(
            "dyn_requests",
            "HTTP requests that have ended, by route and status code. A stream that fails counts "
            "under its error's status, and a client that disconnects counts as 499.",
            "route",
            "status",
        )
        self._prompt_tokens = self._add_counter(
            "dyn_prompt_tokens",
            "Prompt tokens of ended requests that produced output. A prompt counts once, "
            "however many choices it has.",
            "model",
        )
        self._cached_tokens = self._add_counter(
            "dyn_cached_tokens",
            "Prompt tokens of ended requests that the engine found in its prefix cache.",
            "model",
        )
        self._completion_tokens = self._add_counter(
            "dyn_completion_tokens", "Tokens generated for requests that have ended.", "model"
        )
        self._time_to_first_token = self._add_histogram(
            "dyn_time_to_first_token_seconds",
            "Seconds from a request's arrival at the frontend to its first output token.",
        )
        self._queue_time = self._add_histogram(
            "dyn_queue_time_seconds",
            "Seconds for which a tokenized request waited in the frontend for a worker with room. "
            "The wait in the engine's own queue is not included.",
        )
        self._token_gaps = _TokenGapCollector()
        self._registry.register(self._token_gaps)
        self._duration = self._add_histogram(
            "dyn_request_duration_seconds",
            "Seconds from a request's arrival at the frontend to the end of its response, for "
            "requests that produced output.",
        )

    def count_request(self, route: str, status: int, http: HttpContext) -> None:
        """Record an HTTP request that has ended. It may have had several generations."""
        self._requests(route, status).inc()
        if http.record.metrics_model:
            self._duration(http.record.metrics_model).observe(time.monotonic() - http.arrived_at)

    def get_token_gaps(self, model: str) -> TokenGapHistogram:
        return self._token_gaps.by_model[model]

    def on_first_output(self, generation: Generation) -> None:
        context = generation.context
        assert context.first_output_at
        seconds = context.first_output_at - context.arrived_at
        self._time_to_first_token(generation.model.card.name).observe(seconds)
        self._queue_time(generation.model.card.name).observe(context.record.queue_s or 0)

    def on_finished(self, generation: Generation) -> None:
        """Record the token usage of a generation that has ended."""
        context = generation.context
        if context.first_output_at is None:
            return
        if self._on_finished:
            self._on_finished(generation)
        model, usage = generation.model.card.name, generation.usage
        self._prompt_tokens(model).inc(usage.prompt_tokens)
        self._cached_tokens(model).inc(usage.cached_tokens)
        self._completion_tokens(model).inc(usage.completion_tokens)
        context.record.metrics_model = model

    def on_pooled(self, model: str, context: RequestContext, prompt_tokens: int) -> None:
        self._prompt_tokens(model).inc(prompt_tokens)
        context.record.metrics_model = model

    def collect(self) -> list[MetricFamily]:
        return convert_metric_families(self._registry.collect())

    def _add_counter(self, name: str, description: str, *labels: str) -> Callable[..., Counter]:
        return cache(Counter(name, description, labels, registry=self._registry).labels)

    def _add_histogram(self, name: str, description: str) -> Callable[[str], Histogram]:
        registry = self._registry
        histogram = Histogram(name, description, ["model"], registry=registry, buckets=_BUCKETS_S)
        return cache(histogram.labels)
