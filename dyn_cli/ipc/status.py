"""The body of /dyn/status. Each frontend knows its own part, and any of them can add those up."""

from collections import Counter
from typing import Any, Literal

from msgspec import Struct

from dyn_cli.core.blocks import CacheTier
from dyn_cli.core.kv_offload import TierStats
from dyn_cli.core.metrics import MetricFamily
from dyn_cli.core.processing import ProcessorChoice
from dyn_cli.core.request import Speculation

WorkerState = Literal["starting", "ready", "draining", "unreachable", "dead", "parked"]

_ADDED = (
    *("active_requests", "requests", "prompt_tokens", "output_tokens", "first_token_seconds"),
    *("predicted_cached_tokens", "actual_cached_tokens"),
)


class RankStatus(Struct, kw_only=True):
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
    id: str
    model: str
    pool: str
    pid: int | None
    state: WorkerState
    restarts: int
    engine: dict[str, Any] | None
    ranks: list[RankStatus]


class ModelStatus(Struct, kw_only=True):
    names: tuple[str, ...]
    preprocessor: ProcessorChoice
    postprocessor: ProcessorChoice
    helper_pids: list[int]
    waiting: int
    moves: dict[str, int]
    max_tokens_cap: int | None
    tool_call_parser: str | None
    reasoning_parser: str | None


class FrontendStatus(Struct):
    pid: int


class ServerStatus(Struct, kw_only=True):
    version: str
    draining: bool
    router: str
    queued: int
    frontends: list[FrontendStatus]
    models: list[ModelStatus]
    workers: list[WorkerStatus]

    def add(self, other: "ServerStatus") -> None:
        """Another frontend's counts. What both see of the workers stays as this one sees it."""
        self.queued += other.queued
        self.frontends = sorted(self.frontends + other.frontends, key=lambda each: each.pid)
        models = {model.names[0]: model for model in other.models}
        for model in self.models:
            if same := models.get(model.names[0]):
                (moves := Counter(model.moves)).update(same.moves)
                model.moves, model.waiting = moves, model.waiting + same.waiting
                model.helper_pids = model.helper_pids + same.helper_pids
        theirs = other.ranks()
        for key, rank in self.ranks().items():
            if key in theirs:
                rank.cache_drift |= theirs[key].cache_drift
                for name in _ADDED:
                    setattr(rank, name, getattr(rank, name) + getattr(theirs[key], name))

    def ranks(self) -> dict[tuple[str, int], RankStatus]:
        return {(w.id, rank.dp_rank): rank for w in self.workers for rank in w.ranks}


class FrontendSnapshot(Struct):
    """What a frontend sends to whoever connects to its socket in the run folder."""

    name: str
    """Empty for a tree's only frontend."""
    status: ServerStatus
    metrics: list[MetricFamily]
