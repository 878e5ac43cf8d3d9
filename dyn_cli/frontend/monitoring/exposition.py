"""The text of /metrics: the frontends' counts, the tree's status, and the engines' own."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from dyn_cli.core.metrics import MetricFamily, MetricSample
from dyn_cli.ipc.status import FrontendSnapshot, RankStatus, ServerStatus

_RANK_GAUGES = {
    "active_requests": "Sequences that the router has sent to a rank and not seen finish.",
    "cached_blocks": "Blocks that the router knows a rank to hold.",
    "host_blocks": "The same in host memory.",
    "disk_blocks": "The same on disk.",
    "cache_drift": "1 while a rank's cached tokens are not what the router expects.",
    "capacity_blocks": "Blocks that a rank's cache can hold.",
    "engine_running": "Sequences in a rank's batch, by the engine's own count.",
    "engine_waiting": "Sequences in a rank's queue, by the engine's own count.",
}
_RANK_COUNTERS = {
    "output_tokens": "Tokens that a rank has generated.",
    "predicted_cached_tokens": "Prompt tokens that the router expected a rank to have cached.",
    "actual_cached_tokens": "Those that its engine found.",
}
_UNPLACED = "Pages in a rank's cache events that could not be put into the index."
_SPECULATION: dict[str, tuple[str, str]] = {
    "drafts": ("counter", "Steps that verified a draft."),
    "drafted_tokens": ("counter", "Tokens in those drafts."),
    "accepted_tokens": ("counter", "Drafted tokens that the model kept."),
    "mean_acceptance_length": ("gauge", "Tokens per such step, since the start."),
}
_TIERS: dict[str, tuple[str, str]] = {
    "capacity_blocks": ("gauge", "Blocks that the tier can hold."),
    "loaded_blocks": ("counter", "Hits: blocks that left the tier towards the engine."),
    "loaded_bytes": ("counter", "Their bytes."),
    "load_seconds": ("counter", "The time that they took."),
    "saved_blocks": ("counter", "Blocks that were saved to the tier."),
    "saved_bytes": ("counter", "Their bytes."),
    "save_seconds": ("counter", "The time that they took."),
    "dropped_blocks": (
        "counter",
        "Blocks that were not saved, for want of room or time.",
    ),
    "errors": ("counter", "Failed reads and writes, and damaged blocks."),
}


def render(
    status: ServerStatus,
    shares: Iterable[FrontendSnapshot],
    engines: Mapping[str, Iterable[MetricFamily]],
) -> bytes:
    # Each frontend's counters are series of their own. A sum would fall when one of them is
    # silent or restarts, and Prometheus would take that for a reset of all.
    counted = (_with(f, "frontend", share.name) for share in shares for f in _of_frontend(share))
    labelled = (_with(f, "worker", name) for name, families in engines.items() for f in families)
    metrics = list(_summed(chain(counted, _of_tree(status), _of_ranks(status), labelled)))
    registry: Any = SimpleNamespace(collect=lambda: metrics)
    return generate_latest(registry)


def _summed(families: Iterable[MetricFamily]) -> Iterator[Metric]:
    """A name may occur only once, and so may a sample's labels."""
    sums: dict[str, tuple[MetricFamily, Counter[Any]]] = {}
    for family in families:
        _, values = sums.setdefault(family.name, (family, Counter()))
        for sample in family.samples:
            values.update({(sample.name, tuple(sample.labels.items())): sample.value})
    for family, values in sums.values():
        metric = Metric(family.name, family.summary, family.kind)
        for (name, labels), value in values.items():
            metric.add_sample(name, dict(labels), value)
        yield metric


def _with(family: MetricFamily, label: str, value: str) -> MetricFamily:
    if not value:
        return family
    samples = [MetricSample(s.name, s.labels | {label: value}, s.value) for s in family.samples]
    return MetricFamily(family.name, family.summary, family.kind, samples)


def _of_frontend(share: FrontendSnapshot) -> Iterator[MetricFamily]:
    yield from share.metrics
    moves = [
        ({"model": model.names[0], "cause": cause}, count)
        for model in share.status.models
        for cause, count in model.moves.items()
    ]
    yield _family("dyn_moves", "Answers that moved.", "counter", moves)
    ranks = _labelled_ranks(share.status)
    for name, summary in _RANK_COUNTERS.items():
        values = [(labels, getattr(rank, name)) for labels, rank in ranks]
        yield _family(f"dyn_{name}", summary, "counter", values)


def _of_tree(status: ServerStatus) -> Iterator[MetricFamily]:
    ready = [({"worker": w.id}, w.state == "ready") for w in status.workers]
    yield _family("dyn_worker_ready", "1 while it serves.", "gauge", ready)
    restarts = [({"worker": w.id}, w.restarts) for w in status.workers]
    yield _family("dyn_worker_restarts", "New starts.", "counter", restarts)
    yield _family("dyn_queued", "Answers yet to begin.", "gauge", [({}, status.queued)])


def _labelled_ranks(status: ServerStatus) -> list[tuple[dict[str, str], RankStatus]]:
    return [({"worker": w, "dp_rank": str(n)}, rank) for (w, n), rank in status.ranks().items()]


def _of_ranks(status: ServerStatus) -> Iterator[MetricFamily]:
    ranks = _labelled_ranks(status)
    speculating = [(labels, rank.speculation) for labels, rank in ranks if rank.speculation]
    tiers = [(labels | {"tier": t}, s) for labels, rank in ranks for t, s in rank.tiers.items()]
    own = {name: ("gauge", summary) for name, summary in _RANK_GAUGES.items()}
    own["unplaced_pages"] = ("counter", _UNPLACED)
    groups: list[tuple[str, Mapping[str, tuple[str, str]], list[Any]]]
    groups = [
        ("dyn", own, ranks),
        ("dyn_spec", _SPECULATION, speculating),
        ("dyn_tier", _TIERS, tiers),
    ]
    for prefix, table, records in groups:
        for name, (kind, summary) in table.items():
            values = [(labels, getattr(record, name)) for labels, record in records]
            yield _family(f"{prefix}_{name}", summary, kind, values)


def _family(
    name: str, summary: str, kind: str, values: Iterable[tuple[dict[str, str], float]]
) -> MetricFamily:
    sample_name = f"{name}_total" if kind == "counter" else name
    return MetricFamily(name, summary, kind, [MetricSample(sample_name, *each) for each in values])
