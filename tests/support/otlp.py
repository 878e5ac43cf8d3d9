"""An OTLP receiver on loopback, over gRPC and over HTTP, that keeps the spans it gets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.server import wait_until

QUICK_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": 50}
CLIENT_SPAN_ID = "b7ad6b7169203331"


class SpanCollector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for group in request.resource_spans:
            resource = _read_attributes(group.resource)
            self.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    attributes=_read_attributes(span),
                    service=resource["service.name"],
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]
        return messages.ExportTraceServiceResponse()

    def wait_for_request(self, trace):
        """Return the span below the client's, and that span's children in order of their starts."""

        def find(parent):
            return [span for span in self.spans if (span.trace, span.parent) == (trace, parent)]

        (request,) = wait_until(lambda: find(CLIENT_SPAN_ID))
        return request, sorted(find(request.id), key=lambda span: (span.start, span.end))


def _read_attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


def make_trace_headers(trace, flags="01"):
    return {"traceparent": f"00-{trace}-{CLIENT_SPAN_ID}-{flags}"}


@contextmanager
def receive_over_grpc():
    """Yield a collector and its `HOST:PORT`."""
    collector = SpanCollector()
    with ThreadPoolExecutor(1) as thread:
        server = grpc.server(thread)
        service.add_TraceServiceServicer_to_server(collector, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield collector, f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


@contextmanager
def receive_over_http():
    """Yield a collector and its base URL."""
    collector = SpanCollector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield collector, f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
