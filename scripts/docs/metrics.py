"""The generator of docs/reference/metrics.md.

The page is read from a real /metrics body, rendered for a made-up server that has every metric.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from msgspec import inspect as type_info
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from dyn_cli.frontend.monitoring.exposition import render_metrics
from dyn_cli.frontend.monitoring.metrics import RequestMetrics
from dyn_cli.frontend.request_record import RequestRecord
from dyn_cli.frontend.serving.generation import TokenUsage
from dyn_cli.ipc.status import FrontendSnapshot, ServerStatus
from scripts.docs.markdown import format_names, format_plain_text, format_table

_INTRODUCTION = """\
# Metrics

`GET /metrics` returns Prometheus' text format. The response covers the whole server, whichever
frontend handles the request. [`configs/grafana.json`](../../configs/grafana.json) is a Grafana
dashboard for these metrics.

A frontend's counters restart from 0 when that frontend restarts. With several frontends, those
counters therefore have an additional `frontend` label, except that a server that started with one
frontend keeps that one's counters unlabelled. Add up their rates, not their values.
"""

_ENGINE_METRICS = """\
## The engines' own metrics

An engine's metrics keep their names and labels, and gain a `worker` label. Each scrape asks every
worker for them. If a worker takes more than a second to reply, its previous values are used.

| Backend | Metrics |
| --- | --- |
| `vllm` | `vllm:*`, except for those of vLLM's HTTP server |
| `sglang` | `sglang:*`, with `--enable-metrics` |
| A [plug-in](../guides/backends/plugins.md) | Whatever its engine's `metrics()` returns |
| `trtllm` | None. TensorRT-LLM's metrics come from its HTTP server, which dyn replaces |
| `transformers`, `sim` | None |"""

_SECTION_NOTES = {
    "Requests": "",
    "Workers and ranks": "",
    "Speculative decoding": "A rank has these metrics once it has verified a draft.",
    "KV offloading": "The `tier` label is `host` or `disk`.",
}


def render() -> Iterator[str]:
    yield _INTRODUCTION.rstrip()
    metrics = _collect_metrics()
    for section, note in _SECTION_NOTES.items():
        yield f"## {section}"
        yield note
        rows = (_format_row(metric) for metric in metrics if _choose_section(metric) == section)
        yield format_table(["Name", "Type", "Labels", "Description"], rows)
    yield _ENGINE_METRICS


def _collect_metrics() -> list[Metric]:
    requests = RequestMetrics()
    generation: Any = SimpleNamespace(
        model=SimpleNamespace(card=SimpleNamespace(name="model")),
        usage=TokenUsage(1, 1, 1, 1),
        context=SimpleNamespace(arrived_at=0, first_output_at=1, record=RequestRecord()),
    )
    requests.on_first_output(generation)
    requests.on_finished(generation)
    requests.count_request("route", 200, generation.context)
    requests.get_token_gaps("model")
    status = _make_example(type_info.type_info(ServerStatus))
    body = render_metrics(status, [FrontendSnapshot("", status, requests.collect())], {})
    return list(text_string_to_metric_families(body.decode()))


def _make_example(kind: type_info.Type) -> Any:
    """Return a value of this type in which every optional field and collection is filled."""
    match kind:
        case type_info.StructType():
            return kind.cls(**{field.name: _make_example(field.type) for field in kind.fields})
        case type_info.UnionType():
            return _make_example(kind.types[0])
        case type_info.CollectionType():
            return [_make_example(kind.item_type)]
        case type_info.DictType():
            return {_make_example(kind.key_type): _make_example(kind.value_type)}
        case type_info.LiteralType():
            return kind.values[0]
        case type_info.StrType():
            return "example"
    return 1


def _get_labels(metric: Metric) -> list[str]:
    return [label for label in metric.samples[0].labels if label != "le"]


def _choose_section(metric: Metric) -> str:
    if metric.name.startswith("dyn_tier_"):
        return "KV offloading"
    if metric.name.startswith("dyn_spec_"):
        return "Speculative decoding"
    return "Workers and ranks" if "worker" in _get_labels(metric) else "Requests"


def _format_row(metric: Metric) -> list[str]:
    name = f"{metric.name}_total" if metric.type == "counter" else metric.name
    description = format_plain_text(metric.documentation)
    return [f"`{name}`", metric.type, format_names(_get_labels(metric)), description]
