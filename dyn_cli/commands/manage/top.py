"""`dyn top`: a live table with one row for each data-parallel rank of each worker."""

import time
from contextlib import suppress

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dyn_cli.commands.manage.address import ServerAddress, sanitize_for_terminal
from dyn_cli.core.blocks import CacheTier
from dyn_cli.core.errors import LaunchError
from dyn_cli.ipc.status import ModelStatus, RankStatus, ServerStatus, WorkerStatus
from dyn_cli.router.autoscaling import describe_demand

_STATE_COLORS = {"ready": "green", "starting": "yellow", "draining": "yellow"}
_OFFLOAD_TIERS: tuple[CacheTier, ...] = ("host", "disk")
_WIDE_TERMINAL_COLUMNS = 100
_MAX_LABEL_LENGTH = 12
_ACTIVITY_HEADERS = ("running/\nwaiting", "output\ntok/s", "TTFT\nms")


def run_top(address: ServerAddress, interval_s: float, *, once: bool) -> None:
    """Redraw the table until Ctrl-C. With `once`, or without a terminal, print a single table."""
    console = Console(highlight=False)
    previous, fetched_at = _fetch_status(address), time.monotonic()

    def render_next_interval() -> RenderableType:
        nonlocal previous, fetched_at
        time.sleep(interval_s)
        current, elapsed_s = _fetch_status(address), time.monotonic() - fetched_at
        view = render_status(address.url, current, previous, elapsed_s, console.width)
        previous, fetched_at = current, fetched_at + elapsed_s
        return view

    if once or not console.is_terminal:
        console.print(render_next_interval())
        return
    first_view = render_status(address.url, previous, previous, 1, console.width)
    with suppress(KeyboardInterrupt), Live(first_view, console=console, screen=True) as live:
        while True:
            try:
                live.update(render_next_interval())
            except LaunchError as error:  # keep polling, since the server may be restarting
                live.update(Text(f"{error} Press Ctrl-C to quit.", "red"))


def render_status(
    title: str, current: ServerStatus, previous: ServerStatus, elapsed_s: float, width: int
) -> Group:
    """Return the summary lines and the table. Rates cover the `elapsed_s` since `previous`."""
    ranks, previous_ranks = current.ranks(), previous.ranks()
    tokens_per_s = sum(
        _compute_tokens_per_s(rank, previous_ranks.get(key, rank), elapsed_s)
        for key, rank in ranks.items()
    )
    active = sum(rank.active_requests for rank in ranks.values())
    totals = f"  {active:,} active, {current.queued:,} queued, {tokens_per_s:,.0f} tokens/s"
    models = sanitize_for_terminal(", ".join(map(_describe_model, current.models)))
    return Group(
        Text.assemble((title, "bold cyan"), totals),
        Text(models, "dim", no_wrap=True, overflow="ellipsis"),
        _build_table(current, previous, elapsed_s, width),
    )


def _describe_model(model: ModelStatus) -> str:
    """Return a model's name, and what autoscaling makes of its load."""
    if model.state == "asleep":
        return f"{model.names[0]} (asleep)"
    if model.wanted_workers < 0.05:
        return model.names[0]
    wanted = f"wants {model.wanted_workers:.1f} workers: {describe_demand(model.demand)}"
    return f"{model.names[0]} ({wanted})"


def _fetch_status(address: ServerAddress) -> ServerStatus:
    try:
        return msgspec.convert(address.fetch_json("/dyn/status"), ServerStatus)
    except msgspec.ValidationError as error:
        raise LaunchError(
            f"Cannot read the status of the server at {address.url}. Use the same version of dyn "
            "as that server."
        ) from error


def _build_table(
    current: ServerStatus, previous: ServerStatus, elapsed_s: float, width: int
) -> Table:
    ranks, previous_ranks = current.ranks().values(), previous.ranks()
    tiers = [tier for tier in _OFFLOAD_TIERS if any(tier in rank.tiers for rank in ranks)]
    # To fit the offload tiers' columns, a narrow terminal gets less padding and no label column.
    has_room = width >= _WIDE_TERMINAL_COLUMNS or not tiers
    label_columns = _choose_label_column(current.workers) if has_room else {}
    padding = (0, 0, 0, 2 if has_room else 1)

    table = Table(box=None, pad_edge=False, header_style="bold", padding=padding)
    for header in ("worker", *label_columns, "state"):
        table.add_column(header, no_wrap=True)
    cache_headers = [f"{name}\nused/hit" for name in ("KV cache", *tiers)]
    for header in (*_ACTIVITY_HEADERS, *cache_headers, "restarts"):
        table.add_column(header, justify="right", no_wrap=True)

    for worker in current.workers:
        labels = [
            Text(sanitize_for_terminal(column[worker.id])[:_MAX_LABEL_LENGTH])
            for column in label_columns.values()
        ]
        state = Text(worker.state, _STATE_COLORS.get(worker.state, "red"))
        rows = {}
        for rank in worker.ranks:
            name = f"{worker.id}.{rank.dp_rank}" if len(worker.ranks) > 1 else worker.id
            previous_rank = previous_ranks.get((worker.id, rank.dp_rank), rank)
            activity = _format_activity(rank, previous_rank, elapsed_s)
            rows[name] = activity + _format_cache_usage(worker, rank, tiers)
        if not rows:  # a worker that is down has no ranks
            rows[worker.id] = ["-"] * (len(_ACTIVITY_HEADERS) + len(cache_headers))
        for name, cells in rows.items():
            table.add_row(
                Text(sanitize_for_terminal(name)), *labels, state, *cells, str(worker.restarts)
            )
    return table


def _choose_label_column(workers: list[WorkerStatus]) -> dict[str, dict[str, str]]:
    """Return the one column that best tells the workers apart, as `{header: {worker: label}}`."""
    columns = {
        "engine": {w.id: (w.engine or {}).get("backend", "-") for w in workers},
        "model": {w.id: w.model.rpartition("/")[2] for w in workers},
        "pool": {w.id: w.pool for w in workers},
    }
    header = max(columns, key=lambda header: len(set(columns[header].values())))
    return {header: columns[header]}


def _compute_tokens_per_s(rank: RankStatus, previous: RankStatus, elapsed_s: float) -> float:
    # Counters start again from 0 after a restart.
    return max(0, rank.output_tokens - previous.output_tokens) / elapsed_s


def _format_activity(rank: RankStatus, previous: RankStatus, elapsed_s: float) -> list[str]:
    """Return the cells under `_ACTIVITY_HEADERS`.

    The time to first token is the mean of the interval's requests or, if the interval had none, of
    all requests so far.
    """
    requests, first_token_s = rank.requests, rank.first_token_seconds
    if requests > previous.requests:
        requests -= previous.requests
        first_token_s -= previous.first_token_seconds
    return [
        f"{rank.engine_running}/{rank.engine_waiting}",
        f"{_compute_tokens_per_s(rank, previous, elapsed_s):,.0f}",
        f"{1000 * first_token_s / requests:,.0f}" if requests else "-",
    ]


def _format_cache_usage(
    worker: WorkerStatus, rank: RankStatus, tiers: list[CacheTier]
) -> list[str]:
    """Return a `used/hit` cell for the engine's own KV cache, and one for each of `tiers`.

    The hit rate is a share of all prompt tokens. A cached token counts for the slowest tier that it
    was loaded from.
    """
    block_size = (worker.engine or {}).get("block_size", 0)
    from_host, from_disk = (
        rank.tiers[tier].loaded_blocks * block_size if tier in rank.tiers else 0
        for tier in _OFFLOAD_TIERS
    )
    hit_tokens = {
        "device": rank.actual_cached_tokens - from_host,
        "host": from_host - from_disk,
        "disk": from_disk,
    }
    used_blocks = {"device": rank.cached_blocks, "host": rank.host_blocks, "disk": rank.disk_blocks}
    capacity_blocks = {"device": rank.capacity_blocks}
    capacity_blocks |= {tier: stats.capacity_blocks for tier, stats in rank.tiers.items()}
    return [
        f"{_format_percent(used_blocks[tier], capacity_blocks.get(tier, 0))}/"
        f"{_format_percent(hit_tokens[tier], rank.prompt_tokens)}"
        for tier in ("device", *tiers)
    ]


def _format_percent(part: int, whole: int) -> str:
    return f"{min(max(part / whole, 0), 1):.0%}" if whole else "-"
