"""The settings of OpenTelemetry tracing, from `--otlp-traces-endpoint` and standard variables."""

from collections.abc import Mapping
from importlib.util import find_spec

from msgspec import Struct

from dyn_cli.core.errors import ConfigError

_PROTOCOLS = ("grpc", "http/protobuf")


class TracingSettings(Struct, frozen=True):
    """Where a frontend sends its spans."""

    endpoint: str | None
    """None if the standard variables name the endpoint."""
    protocol: str


def build_tracing_settings(
    endpoint: str | None, environ: Mapping[str, str]
) -> TracingSettings | None:
    """Return the settings, or None if nothing asks for traces or a variable turns them off."""

    def read(name: str) -> str:
        names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
        return next(filter(None, map(environ.get, names)), "").strip()

    is_disabled = environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    exporters = (environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower()
    if is_disabled or "otlp" not in exporters or not (endpoint or read("ENDPOINT")):
        return None
    protocol = read("PROTOCOL").lower() or "grpc"  # the default of vLLM and of SGLang
    if protocol not in _PROTOCOLS and has_tracing_libraries():
        raise ConfigError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, but dyn exports traces only with "
            f"{' or '.join(_PROTOCOLS)}. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to one of them."
        )
    if (
        endpoint
        and protocol == "http/protobuf"
        and not endpoint.startswith(("http://", "https://"))
    ):
        raise ConfigError(
            "With the protocol http/protobuf, --otlp-traces-endpoint must be a whole URL, such as "
            "http://localhost:4318/v1/traces."
        )
    return TracingSettings(endpoint, protocol)


def parse_endpoint(text: str) -> str:
    if len(text.split()) != 1:
        raise ValueError("must be a URL or HOST:PORT, such as grpc://localhost:4317")
    return text.strip()


def has_tracing_libraries() -> bool:
    """Return whether the `otel` extra is installed."""
    modules = ("sdk", "exporter.otlp.proto.grpc", "exporter.otlp.proto.http")
    try:
        return all(find_spec(f"opentelemetry.{module}") for module in modules)
    except ModuleNotFoundError:
        return False
