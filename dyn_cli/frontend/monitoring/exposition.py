"""Renders /metrics from the frontends' counters, the server's status and the engines' metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from dyn_cli.core.metrics import MetricFamily, MetricSample
from dyn_cli.ipc.status import FrontendSnapshot, RankStatus, ServerStatus

_Labels = dict[str, str]


class _MetricSpec(NamedTuple):
    """A metric's type and its HELP text, which is also its entry in the manual."""

    kind: Literal["counter", "gauge"]
    description: str


def _counter(description: str) -> _MetricSpec:
    return _MetricSpec("counter", description)


def _gauge(description: str) -> _MetricSpec:
    return _MetricSpec("gauge", description)


_QUEUED = _gauge("Sequences that have been admitted and have not produced a token yet.")
_HELD = _gauge("Sequences that the frontends hold back, because every rank of the model is full.")
_WANTED_WORKERS = _gauge(
    "Workers that the autoscaling rule wants for this server's requests to the model, unrounded."
)
_WANTED_PREFILL_WORKERS = _gauge(
    "Prefill workers that the autoscaling rule wants for the model, beside dyn_wanted_workers."
)
_SPLITS = _counter(
    "Long prompts for decode workers that went to a prefill worker (outcome=split), or that did "
    "not, because those were busy or absent. outcome=failed counts the splits that were redone."
)
_DEMAND = _gauge(
    "The terms of dyn_wanted_workers, each in fully used workers: prefill, memory, sequences and "
    "backlog."
)
_MIGRATIONS = _counter(
    "Sequences migrated off a worker, because the worker crashed (cause=crash) or was draining "
    "(cause=drain)."
)
_WORKER_READY = _gauge("1 while the worker accepts requests, and 0 otherwise.")
_WORKER_RESTARTS = _counter("Times that the worker has been restarted.")

# In the tables below, a key is both a field of the status record and the end of the metric's name.
_PER_FRONTEND_RANK_METRICS = {
    "output_tokens": _counter("Tokens that the rank has generated, counted as they arrive."),
    "predicted_cached_tokens": _counter(
        "Prompt tokens that the router expected to be in the rank's prefix cache."
    ),
    "actual_cached_tokens": _counter(
        "Prompt tokens that the rank's engine reported as prefix cache hits."
    ),
}
_RANK_METRICS = {
    "active_requests": _gauge("Sequences that were routed to the rank and have not finished."),
    "cached_blocks": _gauge("KV blocks in the rank's device cache, according to the router."),
    "host_blocks": _gauge("KV blocks in the rank's host memory tier, according to the router."),
    "disk_blocks": _gauge("KV blocks that the rank can load from disk, according to the router."),
    "cache_drift": _gauge(
        "1 while the rank's prefix cache hits differ from the router's predictions, and 0 "
        "otherwise."
    ),
    "capacity_blocks": _gauge("KV blocks that the rank's device cache can hold."),
    "engine_running": _gauge("Sequences in the rank's running batch, as its engine reports them."),
    "engine_waiting": _gauge("Sequences in the rank's waiting queue, as its engine reports them."),
    "unplaced_pages": _counter(
        "Pages in the engine's KV cache events that could not be added to the router's index."
    ),
}
_SPECULATIVE_DECODING_METRICS = {
    "drafts": _counter("Speculative decoding steps that verified a draft."),
    "drafted_tokens": _counter("Tokens that speculative decoding has drafted."),
    "accepted_tokens": _counter("Tokens drafted by speculative decoding that the model accepted."),
    "mean_acceptance_length": _gauge(
        "Mean tokens generated per speculative decoding step since the worker started, including "
        "the model's own token."
    ),
}
_TIER_METRICS = {
    "capacity_blocks": _gauge("KV blocks that the offload tier can hold."),
    "loaded_blocks": _counter(
        "KV blocks loaded from the offload tier (cache hits). A block from disk also counts as a "
        "load from the host tier."
    ),
    "loaded_bytes": _counter("Bytes of KV blocks loaded from the offload tier."),
    "load_seconds": _counter("Seconds spent loading KV blocks from the offload tier."),
    "saved_blocks": _counter("KV blocks saved to the offload tier."),
    "saved_bytes": _counter("Bytes of KV blocks saved to the offload tier."),
    "save_seconds": _counter("Seconds spent saving KV blocks to the offload tier."),
    "dropped_blocks": _counter(
        "KV blocks that were not saved because the offload tier was full or could not keep up."
    ),
    "errors": _counter("Failed reads, failed writes and corrupt KV blocks in the offload tier."),
    "pulled_blocks": _counter("KV blocks pulled into the host tier from other workers."),
    "pulled_bytes": _counter("Bytes of KV blocks pulled into the host tier from other workers."),
    "pull_seconds": _counter("Seconds spent pulling KV blocks from other workers."),
    "failed_pulls": _counter("Pulls from other workers that failed, and became cache misses."),
    "served_blocks": _counter("KV blocks that other workers have pulled from the host tier."),
    "held_blocks": _gauge("KV blocks that are pinned in the host tier for a pull or a handoff."),
}


def render_metrics(
    status: ServerStatus,
    snapshots: Iterable[FrontendSnapshot],
    engine_metrics: Mapping[str, Iterable[MetricFamily]],
) -> bytes:
    """Return the body of /metrics. `engine_metrics` is keyed by worker id."""
    # Each frontend's counters are separate series. Their sum would fall when one frontend restarts
    # or does not reply, and Prometheus would read that as a reset of the whole counter.
    frontends = (
        _add_label(family, "frontend", snapshot.name)
        for snapshot in snapshots
        for family in _collect_frontend_metrics(snapshot)
    )
    engines = (
        _add_label(family, "worker", worker_id)
        for worker_id, families in engine_metrics.items()
        for family in families
    )
    server = chain(_collect_server_metrics(status), _collect_rank_metrics(status))
    metrics = list(_merge_families(chain(frontends, server, engines)))
    registry: Any = SimpleNamespace(collect=lambda: metrics)
    return generate_latest(registry)


def _collect_frontend_metrics(snapshot: FrontendSnapshot) -> Iterator[MetricFamily]:
    yield from snapshot.metrics
    migrations = [
        ({"model": model.names[0], "cause": cause}, count)
        for model in snapshot.status.models
        for cause, count in model.moves.items()
    ]
    yield _build_family("dyn_moves", _MIGRATIONS, migrations)
    splits = [
        ({"model": model.names[0], "outcome": outcome}, count)
        for model in snapshot.status.models
        for outcome, count in model.splits.items()
    ]
    yield _build_family("dyn_splits", _SPLITS, splits)
    yield from _build_families("dyn", _PER_FRONTEND_RANK_METRICS, _label_ranks(snapshot.status))


def _collect_server_metrics(status: ServerStatus) -> Iterator[MetricFamily]:
    ready = [({"worker": worker.id}, worker.state == "ready") for worker in status.workers]
    yield _build_family("dyn_worker_ready", _WORKER_READY, ready)
    restarts = [({"worker": worker.id}, worker.restarts) for worker in status.workers]
    yield _build_family("dyn_worker_restarts", _WORKER_RESTARTS, restarts)
    yield _build_family("dyn_queued", _QUEUED, [({}, status.queued)])
    held = [({"model": model.names[0]}, model.held) for model in status.models]
    yield _build_family("dyn_held", _HELD, held)
    wanted = [({"model": model.names[0]}, model.wanted_workers) for model in status.models]
    yield _build_family("dyn_wanted_workers", _WANTED_WORKERS, wanted)
    wanted = [({"model": m.names[0]}, m.wanted_prefill_workers) for m in status.models]
    yield _build_family("dyn_wanted_prefill_workers", _WANTED_PREFILL_WORKERS, wanted)
    terms = [
        ({"model": model.names[0], "term": term}, getattr(model.demand, term))
        for model in status.models
        for term in ("prefill", "memory", "sequences", "backlog")
    ]
    yield _build_family("dyn_demand_workers", _DEMAND, terms)


def _collect_rank_metrics(status: ServerStatus) -> Iterator[MetricFamily]:
    ranks = _label_ranks(status)
    yield from _build_families("dyn", _RANK_METRICS, ranks)
    speculation = [(labels, rank.speculation) for labels, rank in ranks if rank.speculation]
    yield from _build_families("dyn_spec", _SPECULATIVE_DECODING_METRICS, speculation)
    tiers = [
        (labels | {"tier": tier}, stats)
        for labels, rank in ranks
        for tier, stats in rank.tiers.items()
    ]
    yield from _build_families("dyn_tier", _TIER_METRICS, tiers)


def _label_ranks(status: ServerStatus) -> list[tuple[_Labels, RankStatus]]:
    return [
        ({"worker": worker_id, "dp_rank": str(dp_rank)}, rank)
        for (worker_id, dp_rank), rank in status.ranks().items()
    ]


def _build_families(
    prefix: str, specs: Mapping[str, _MetricSpec], records: list[tuple[_Labels, Any]]
) -> Iterator[MetricFamily]:
    """Yield one family for each field in `specs`, with one sample from each record."""
    for field, spec in specs.items():
        values = [(labels, getattr(record, field)) for labels, record in records]
        yield _build_family(f"{prefix}_{field}", spec, values)


def _build_family(
    name: str, spec: _MetricSpec, values: Iterable[tuple[_Labels, float]]
) -> MetricFamily:
    sample_name = f"{name}_total" if spec.kind == "counter" else name
    samples = [MetricSample(sample_name, labels, value) for labels, value in values]
    return MetricFamily(name, spec.description, spec.kind, samples)


def _add_label(family: MetricFamily, label: str, value: str) -> MetricFamily:
    """Return `family` with the label on every sample, or unchanged if `value` is empty."""
    if not value:
        return family
    samples = [MetricSample(s.name, s.labels | {label: value}, s.value) for s in family.samples]
    return MetricFamily(family.name, family.summary, family.kind, samples)


def _merge_families(families: Iterable[MetricFamily]) -> Iterator[Metric]:
    """Join families with one name and add up samples with equal labels, as Prometheus requires."""
    merged: dict[str, tuple[MetricFamily, Counter[Any]]] = {}
    for family in families:
        _, values = merged.setdefault(family.name, (family, Counter()))
        for sample in family.samples:
            values.update({(sample.name, tuple(sample.labels.items())): sample.value})
    for family, values in merged.values():
        metric = Metric(family.name, family.summary, family.kind)
        for (name, labels), value in values.items():
            metric.add_sample(name, dict(labels), value)
        yield metric
