"""Keeps each sequence on one version of the weights and of its adapter, while workers differ."""

import random

from dyn_cli.core.revision import RequestVersion
from dyn_cli.core.routing import RouteTarget
from dyn_cli.frontend.models.registry import ServedModel


def list_versions(model: ServedModel, adapter: str | None) -> dict[str, RequestVersion]:
    """Return the version that each usable worker would give a request, by the worker's id."""
    workers = model.roster.usable
    return {w.id: RequestVersion.of_engine(w.engine, adapter) for w in workers if w.engine}


def narrow_to_version(
    model: ServedModel, targets: list[RouteTarget], adapter: str | None, kept: RequestVersion | None
) -> tuple[RequestVersion, list[RouteTarget]]:
    """Return one version and its targets: `kept`, or else that of a random target.

    The router compares targets under one cache identity, so it cannot choose between versions. A
    random target gives each version a share of the requests that matches its share of the ranks.
    """
    versions = list_versions(model, adapter)
    version = versions[random.choice(targets).worker] if kept is None else kept
    return version, [target for target in targets if versions[target.worker] == version]
