"""`dyn top`: every worker and rank, with its rates since the last look."""

import time
from contextlib import suppress

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dyn_cli.commands.manage.address import ServerAddress, printable
from dyn_cli.core.blocks import CacheTier
from dyn_cli.core.errors import LaunchError
from dyn_cli.ipc.status import RankStatus, ServerStatus, WorkerStatus

_COLOURS = {"ready": "green", "starting": "yellow", "draining": "yellow"}
_LOWER_TIERS: tuple[CacheTier, ...] = ("host", "disk")
_WIDE_COLUMNS = 100


def top(address: ServerAddress, interval_s: float, *, once: bool) -> None:
    """Off a terminal it prints one table."""

    def read() -> ServerStatus:
        try:
            return msgspec.convert(address.get("/dyn/status"), ServerStatus)
        except msgspec.ValidationError as error:
            raise LaunchError(f"{address.url} is not this version of dyn.") from error

    console, title = Console(highlight=False), address.url
    before, read_at = read(), time.monotonic()

    def look() -> RenderableType:
        nonlocal before, read_at
        time.sleep(interval_s)
        now, seconds = read(), time.monotonic() - read_at
        view = draw(title, now, before, seconds, console.width)
        before, read_at = now, read_at + seconds
        return view

    if once or not console.is_terminal:
        return console.print(look())
    first = draw(title, before, before, 1, console.width)
    with suppress(KeyboardInterrupt), Live(first, console=console, screen=True) as live:
        while True:
            try:
                live.update(look())
            except LaunchError as error:  # it may be restarting
                live.update(Text(f"{error} Ctrl-C quits.", "red"))


def draw(title: str, now: ServerStatus, before: ServerStatus, seconds: float, width: int) -> Group:
    ranks, earlier = now.ranks(), before.ranks()
    tiers = [t for t in _LOWER_TIERS if any(t in rank.tiers for rank in ranks.values())]
    is_roomy = width >= _WIDE_COLUMNS or not tiers
    kinds = _kinds(now.workers) if is_roomy else {}
    padding = (0, 0, 0, 2 if is_roomy else 1)
    table = Table(box=None, pad_edge=False, header_style="bold", padding=padding)
    for name in ("worker", *kinds, "state"):
        table.add_column(name, no_wrap=True)
    caches = (f"{name}\nuse/hit" for name in ("cache", *tiers))
    for name in ("run/\nwait", "tok/s", "first\nms", *caches, "re-\nstarts"):
        table.add_column(name, justify="right", no_wrap=True)
    for worker in now.workers:
        state = Text(worker.state, _COLOURS.get(worker.state, "red"))
        facts = [*(Text(_short(kind[worker.id])) for kind in kinds.values()), state]
        for rank in worker.ranks:
            name = f"{worker.id}.{rank.dp_rank}" if len(worker.ranks) > 1 else worker.id
            last = earlier.get((worker.id, rank.dp_rank), rank)
            figures = [*_activity(rank, last, seconds), *_caches(worker, rank, tiers)]
            table.add_row(Text(printable(name)), *facts, *figures, str(worker.restarts))
        if not worker.ranks:
            blanks = ["-"] * (4 + len(tiers))
            table.add_row(Text(printable(worker.id)), *facts, *blanks, str(worker.restarts))
    rate = sum(_rate(rank, earlier.get(key, rank), seconds) for key, rank in ranks.items())
    open_requests = sum(rank.active_requests for rank in ranks.values())
    head = f"  {open_requests:,} open, {now.queued:,} queued, {rate:,.0f} tokens/s"
    models = printable(", ".join(model.names[0] for model in now.models))
    lines = (
        Text.assemble((title, "bold cyan"), head),
        Text(models, "dim", no_wrap=True, overflow="ellipsis"),
    )
    return Group(*lines, table)


def _kinds(workers: list[WorkerStatus]) -> dict[str, dict[str, str]]:
    """The column that tells the pools apart, if there are several: by engine, model or name."""
    columns = {
        "engine": {w.id: (w.engine or {}).get("backend", "-") for w in workers},
        "model": {w.id: w.model.rpartition("/")[2] for w in workers},
        "pool": {w.id: w.pool for w in workers},
    }
    title = max(columns, key=lambda title: len(set(columns[title].values())))
    return {title: columns[title]}


def _short(text: str) -> str:
    return printable(text)[:12]


def _rate(rank: RankStatus, last: RankStatus, seconds: float) -> float:
    return max(0, rank.output_tokens - last.output_tokens) / seconds


def _activity(rank: RankStatus, last: RankStatus, seconds: float) -> list[str]:
    """The time to the first token is that of the new requests, or if there are none, of all."""
    requests, waited_s = rank.requests, rank.first_token_seconds
    if requests > last.requests:
        requests, waited_s = requests - last.requests, waited_s - last.first_token_seconds
    return [
        f"{rank.engine_running}/{rank.engine_waiting}",
        f"{_rate(rank, last, seconds):,.0f}",
        f"{1000 * waited_s / requests:,.0f}" if requests else "-",
    ]


def _caches(worker: WorkerStatus, rank: RankStatus, tiers: list[CacheTier]) -> list[str]:
    """Hits are shares of the prompt tokens, each counted for the slowest tier that it came from."""
    block_size = (worker.engine or {}).get("block_size", 0)
    host, disk = (
        rank.tiers[t].loaded_blocks * block_size if t in rank.tiers else 0 for t in _LOWER_TIERS
    )
    hits = {"device": rank.actual_cached_tokens - host, "host": host - disk, "disk": disk}
    sizes = {"device": (rank.cached_blocks, rank.capacity_blocks)} | {
        tier: (getattr(rank, f"{tier}_blocks"), stats.capacity_blocks)
        for tier, stats in rank.tiers.items()
    }
    return [
        f"{_share(*sizes.get(tier, (0, 0)))}/{_share(hits[tier], rank.prompt_tokens)}"
        for tier in ("device", *tiers)
    ]


def _share(part: int, whole: int) -> str:
    return f"{min(max(part / whole, 0), 1):.0%}" if whole else "-"
