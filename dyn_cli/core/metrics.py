"""Prometheus metrics on their way between processes."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct


class MetricSample(Struct, frozen=True, array_like=True):
    name: str
    labels: dict[str, str]
    value: float


class MetricFamily(Struct, frozen=True, array_like=True):
    name: str
    summary: str
    kind: str
    samples: list[MetricSample]


def convert_metric_families(collected: Iterable[Any]) -> list[MetricFamily]:
    """From the `collect()` of a prometheus_client registry."""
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
