"""Prometheus metrics on their way between processes."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct


class Sample(Struct, frozen=True, array_like=True):
    name: str
    labels: dict[str, str]
    value: float


class Family(Struct, frozen=True, array_like=True):
    name: str
    summary: str
    kind: str
    samples: list[Sample]


def families_of(collected: Iterable[Any]) -> list[Family]:
    """From the `collect()` of a prometheus_client registry."""
    return [
        Family(
            family.name,
            family.documentation,
            family.type,
            [
                Sample(s.name, {name: str(text) for name, text in s.labels.items()}, float(s.value))
                for s in family.samples
                if s.name != f"{family.name}_created"
            ],
        )
        for family in collected
    ]
