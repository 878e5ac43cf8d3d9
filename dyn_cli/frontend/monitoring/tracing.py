"""Exports a trace of each request with OpenTelemetry. Only a frontend that traces imports this.

The request's own span is open while it runs, so that the engine can be given a parent. The spans of
its stages are made afterwards from its `RequestRecord`, so no stage knows of OpenTelemetry.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from dyn_cli import __version__
from dyn_cli.config.tracing import TracingSettings
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.request_record import AttemptRecord, RequestRecord

log = logging.getLogger(__name__)

_FLUSH_TIMEOUT_S = 2
_WARNING_INTERVAL_S = 60

_Attributes = dict[str, str | int | list[str]]


class _Stage(NamedTuple):
    """A span below the request's, with times from `time.monotonic`."""

    name: str
    start: float
    end: float
    attributes: _Attributes


class RequestTracer:
    """Traces requests under the client's `traceparent`, with the GenAI conventions' attributes."""

    def __init__(self, settings: TracingSettings) -> None:
        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "dyn"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_create_exporter(settings)))
        self._tracer = self._provider.get_tracer("dyn", __version__)
        self._spans: dict[HttpContext, tuple[trace.Span, int]] = {}
        # The thread starts now, because Python allows no new thread while it exits.
        self._must_flush = threading.Event()
        self._flusher = threading.Thread(target=self._flush_when_asked, daemon=True)
        self._flusher.start()
        atexit.register(self._flush_briefly)
        logging.getLogger("opentelemetry").addHandler(_SdkWarningHandler(logging.WARNING))

    def begin(self, route: str, http: HttpContext) -> None:
        names = propagate.get_global_textmap().fields
        headers = {name: http.get_header(name.lower().encode()) for name in names}
        parent = propagate.extract({name: value for name, value in headers.items() if value})
        start_ns = time.time_ns() - int((time.monotonic() - http.arrived_at) * 1e9)
        kind = trace.SpanKind.SERVER
        span = self._tracer.start_span(f"POST {route}", parent, kind, start_time=start_ns)
        propagate.inject(http.record.trace_headers, trace.set_span_in_context(span, parent))
        self._spans[http] = span, start_ns

    def end(self, route: str, status: int, http: HttpContext) -> None:
        span, arrived_ns = self._spans.pop(http, (None, 0))
        record, now = http.record, time.monotonic()
        if span is None or not span.is_recording():
            return
        if record.operation:
            span.update_name(f"{record.operation} {record.model}")
        span.set_attributes(_describe_request(route, status, http))
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        context, epoch_ns = trace.set_span_in_context(span), arrived_ns - int(http.arrived_at * 1e9)
        for name, start, end, attributes in _list_stages(record, http.arrived_at, now):
            start_ns, end_ns = (epoch_ns + int(seconds * 1e9) for seconds in (start, end))
            stage = self._tracer.start_span(
                name, context, attributes=attributes, start_time=start_ns
            )
            stage.end(end_ns)
        span.end(epoch_ns + int(now * 1e9))

    def _flush_briefly(self) -> None:
        """Export what is left. The SDK's own flush would retry each batch for a dead collector."""
        self._must_flush.set()
        self._flusher.join(_FLUSH_TIMEOUT_S)

    def _flush_when_asked(self) -> None:
        self._must_flush.wait()
        self._provider.force_flush()


class _SdkWarningHandler(logging.Handler):
    """Puts the SDK's warnings in dyn's log, at most one a minute. Each failed batch has several."""

    _next_warning_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + _WARNING_INTERVAL_S
            log.warning("Traces may be lost: %s", record.getMessage())


def _create_exporter(settings: TracingSettings) -> SpanExporter:
    """Return an exporter, which reads whatever `settings` lacks from the standard variables."""
    if settings.protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(settings.endpoint)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    # vLLM's and SGLang's examples give a plain-text endpoint as grpc://HOST:PORT or as HOST:PORT.
    has_certificate = any(
        f"OTEL_EXPORTER_OTLP_{name}CERTIFICATE" in os.environ for name in ("", "TRACES_")
    )
    is_plain = settings.endpoint and urlsplit(settings.endpoint).scheme != "https"
    return over_grpc.OTLPSpanExporter(
        settings.endpoint, insecure=True if is_plain and not has_certificate else None
    )


def _describe_request(route: str, status: int, http: HttpContext) -> _Attributes:
    record = http.record
    attributes = {
        "http.request.method": "POST",
        "http.route": route,
        "http.response.status_code": status,
        "error.type": record.error,
        "gen_ai.provider.name": "dyn",
        "gen_ai.operation.name": record.operation,
        "gen_ai.request.id": http.request_id,
        "gen_ai.request.model": record.model,
        "gen_ai.response.finish_reasons": record.finish_reasons or None,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "gen_ai.usage.output_tokens": record.completion_tokens,
    }
    return {
        name: value for name, value in attributes.items() if isinstance(value, str | int | list)
    }


def _list_stages(record: RequestRecord, arrived_at: float, now: float) -> Iterator[_Stage]:
    if record.preprocessed_at is None:
        return
    yield _Stage("preprocessing", arrived_at, record.preprocessed_at, {})
    attempts = record.attempts
    yield _Stage(
        "queue", record.preprocessed_at, attempts[0].routing_started_at if attempts else now, {}
    )
    for attempt in attempts:
        yield from _list_attempt_stages(attempt, attempt.ended_at or now)
    generating = [attempt for attempt in attempts if attempt.kind == "generate"]
    for left, taken in pairwise([*generating, None]):
        if left and left.migration:
            resumed_at = taken and (taken.first_output_at or taken.ended_at)
            cause: _Attributes = {"dyn.migration.cause": left.migration}
            yield _Stage("migration", left.ended_at or now, resumed_at or now, cause)


def _list_attempt_stages(attempt: AttemptRecord, ended_at: float) -> Iterator[_Stage]:
    rank: _Attributes = {"dyn.worker": attempt.target.worker, "dyn.dp_rank": attempt.target.dp_rank}
    expectation = rank | {"dyn.expected_cached_tokens": attempt.expected_cached_tokens}
    yield _Stage("routing", attempt.routing_started_at, attempt.sent_at, expectation)
    yield _Stage("prefill", attempt.sent_at, attempt.first_output_at or ended_at, rank)
    if attempt.first_output_at and attempt.kind == "generate":
        yield _Stage("decode", attempt.first_output_at, ended_at, rank)
