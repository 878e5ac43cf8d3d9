"""The body of `/dyn/status`. Each frontend counts its own requests, and any can add them up."""

from collections import Counter
from collections.abc import Collection
from typing import Any, Literal

from msgspec import Struct

from dyn_cli.core.blocks import CacheTier
from dyn_cli.core.kv_offload import TierStats
from dyn_cli.core.kv_transfer import WorkerRole
from dyn_cli.core.metrics import MetricFamily
from dyn_cli.core.processing import ProcessorChoice
from dyn_cli.core.request import Speculation
from dyn_cli.core.scaling import ModelDemand

WorkerState = Literal["starting", "ready", "draining", "unreachable", "dead", "parked"]

ModelState = Literal["starting", "ready", "degraded", "restarting", "unavailable", "asleep"]
"""A `degraded` model serves, but has a parked worker. Requests wait for a `restarting` one.

An `asleep` model has no worker, and its next request starts one.
"""

_PER_FRONTEND_COUNTERS = (
    *("active_requests", "requests", "prompt_tokens", "output_tokens", "first_token_seconds"),
    *("predicted_cached_tokens", "actual_cached_tokens"),
)


class RankStatus(Struct, kw_only=True):
    """The traffic, load and KV cache of one data-parallel rank."""

    dp_rank: int
    active_requests: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    first_token_seconds: float
    cached_blocks: int
    host_blocks: int
    disk_blocks: int
    capacity_blocks: int
    predicted_cached_tokens: int
    actual_cached_tokens: int
    cache_drift: bool
    unplaced_pages: int
    engine_running: int
    engine_waiting: int
    speculation: Speculation | None
    tiers: dict[CacheTier, TierStats]


class WorkerStatus(Struct, kw_only=True):
    """The state of one worker and its ranks."""

    id: str
    model: str
    pool: str
    pid: int | None
    state: WorkerState
    restarts: int
    engine: dict[str, Any] | None
    ranks: list[RankStatus]
    role: WorkerRole = "both"


class ModelStatus(Struct, kw_only=True):
    """The processing settings and request counts of one served model."""

    names: tuple[str, ...]
    preprocessor: ProcessorChoice
    postprocessor: ProcessorChoice
    helper_pids: list[int]
    waiting: int
    moves: dict[str, int]
    """The number of migrations, by their cause: `crash` or `drain`."""
    max_tokens_cap: int | None
    tool_call_parser: str | None
    reasoning_parser: str | None
    tool_call_example: str | None = None
    """The call `get_weather(city="Oslo", days=2)` as the model writes it, if dyn knows how."""
    state: ModelState = "ready"
    held: int = 0
    """The number of sequences that the frontends hold, because every rank is full."""
    demand: ModelDemand = ModelDemand()
    wanted_workers: float = 0
    """The number of workers that the autoscaling rule gives for `demand`, before rounding."""
    prefill_demand: ModelDemand = ModelDemand()
    """The load on the prefill workers. `demand` is that on all others."""
    wanted_prefill_workers: float = 0
    splits: dict[str, int] = {}
    """The number of long prompts for decode workers, by outcome. See `dyn_splits`."""


def compute_model_state(workers: Collection[tuple[WorkerState, bool]]) -> ModelState:
    """Return a model's state, given each worker's state and whether that worker has ever served."""
    states = {state for state, _ in workers}
    if "ready" in states:
        return "degraded" if "parked" in states else "ready"
    if any(has_served and state != "parked" for state, has_served in workers):
        return "restarting"
    return "starting" if "starting" in states else "unavailable"


class FrontendStatus(Struct):
    """One frontend process."""

    pid: int


class ServerStatus(Struct, kw_only=True):
    """The status of the whole server, or of the part that one frontend has counted."""

    version: str
    draining: bool
    router: str
    queued: int
    frontends: list[FrontendStatus]
    models: list[ModelStatus]
    workers: list[WorkerStatus]

    def add(self, other: "ServerStatus") -> None:
        """Add another frontend's counts. Facts that both report about a worker stay as they are
        here.
        """
        self.queued += other.queued
        self.frontends = sorted(self.frontends + other.frontends, key=lambda each: each.pid)
        models = {model.names[0]: model for model in other.models}
        for model in self.models:
            same = models.get(model.names[0])
            if same:
                model.moves = _add_counts(model.moves, same.moves)
                model.splits = _add_counts(model.splits, same.splits)
                model.waiting += same.waiting
                model.held += same.held
                model.demand += same.demand
                model.prefill_demand += same.prefill_demand
                model.helper_pids = model.helper_pids + same.helper_pids
        theirs = other.ranks()
        for key, rank in self.ranks().items():
            if key in theirs:
                rank.cache_drift |= theirs[key].cache_drift
                for name in _PER_FRONTEND_COUNTERS:
                    setattr(rank, name, getattr(rank, name) + getattr(theirs[key], name))

    def ranks(self) -> dict[tuple[str, int], RankStatus]:
        """Return every rank by its worker's id and its rank number."""
        return {(w.id, rank.dp_rank): rank for w in self.workers for rank in w.ranks}


def _add_counts(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    total = Counter(first)
    total.update(second)  # unlike `+`, this keeps the counts that are zero
    return total


class FrontendSnapshot(Struct):
    """One frontend's status and metrics, sent to whoever connects to its socket in the run
    directory.
    """

    name: str
    """The frontend's name, which is empty if the server has only one frontend."""
    status: ServerStatus
    metrics: list[MetricFamily]
