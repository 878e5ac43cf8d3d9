"""Tells the metrics, the request log and the tracer of each HTTP request."""

import logging
from typing import TYPE_CHECKING

from dyn_cli.config.http import LoggedRequests
from dyn_cli.config.tracing import TracingSettings, has_tracing_libraries
from dyn_cli.core.errors import ConfigError
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.monitoring.metrics import RequestMetrics
from dyn_cli.frontend.monitoring.request_log import log_request

if TYPE_CHECKING:
    from dyn_cli.frontend.monitoring.tracing import RequestTracer

log = logging.getLogger(__name__)


class RequestMonitor:
    """The `RequestObserver` of a frontend."""

    def __init__(
        self, metrics: RequestMetrics, logged: LoggedRequests, tracing: TracingSettings | None
    ) -> None:
        self._metrics = metrics
        self._logged = logged
        self._is_tracing_wanted = tracing is not None
        self._tracer = _create_tracer(tracing) if tracing else None

    def on_request_started(self, route: str, http: HttpContext) -> None:
        if not self._is_tracing_wanted or http.scope["method"] != "POST" or route == "/ping":
            return
        if self._tracer:
            self._tracer.begin(route, http)
        elif http.get_header(b"traceparent"):  # The engine may still trace.
            http.record.trace_headers["traceparent"] = http.get_header(b"traceparent")

    def on_request_ended(self, route: str, status: int, http: HttpContext) -> None:
        self._metrics.count_request(route, status, http)
        log_request(self._logged, route, status, http)
        if self._tracer:
            self._tracer.end(route, status, http)


def _create_tracer(settings: TracingSettings) -> "RequestTracer | None":
    if not has_tracing_libraries():
        log.warning(
            "An OTLP endpoint is set, but dyn exports no spans of its own without its `otel` "
            "extra. Install that, or set OTEL_TRACES_EXPORTER=none."
        )
        return None
    try:  # The SDK reads some of its variables during the import, and raises bare exceptions.
        from dyn_cli.frontend.monitoring.tracing import RequestTracer

        tracer = RequestTracer(settings)
    except Exception as error:
        raise ConfigError(
            f"OpenTelemetry rejects its settings: {str(error).rstrip('.')}. Check the OTEL_* "
            "environment variables."
        ) from error
    log.info("Exporting traces with the OTLP protocol %s.", settings.protocol)
    return tracer
