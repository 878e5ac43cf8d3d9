"""Prometheus metrics in a form that can be sent between processes."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct


class MetricSample(Struct, frozen=True, array_like=True):
    """One line of a metric: its name, labels and value."""

    name: str
    labels: dict[str, str]
    value: float


class MetricFamily(Struct, frozen=True, array_like=True):
    """One metric with its help text, its type and all of its samples."""

    name: str
    summary: str
    kind: str
    samples: list[MetricSample]


def convert_metric_families(collected: Iterable[Any]) -> list[MetricFamily]:
    """Convert the result of a prometheus_client `collect()`, without its `_created` samples."""
    return [
        MetricFamily(
            family.name,
            family.documentation,
            family.type,
            [
                MetricSample(
                    s.name, {name: str(text) for name, text in s.labels.items()}, float(s.value)
                )
                for s in family.samples
                if s.name != f"{family.name}_created"
            ],
        )
        for family in collected
    ]
