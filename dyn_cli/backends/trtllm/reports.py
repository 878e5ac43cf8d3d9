"""Polls TensorRT-LLM for its KV cache events and iteration statistics, and converts them.

The engine does not push either kind of report. It queues them for all of its ranks together.
"""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any, TypeVar

from dyn_cli.core.blocks import TIERS, CacheEvent
from dyn_cli.core.engine import RankLoad
from dyn_cli.core.request import Speculation
from dyn_cli.kvcache.events.translation import HashTranslator

log = logging.getLogger(__name__)

T = TypeVar("T")

_RUNNING_KEYS = ("numContextRequests", "numGenRequests")
_WAITING_KEYS = ("numQueuedContextRequests", "numQueuedGenRequests", "numPausedRequests")
_SPECULATION_KEYS = ("numRequestsWithDraftTokens", "numDraftTokens", "numAcceptedTokens")


async def poll(fetch: Callable[[], T], deliver: Callable[[T], None], interval_s: float) -> None:
    """Run `fetch` on a thread and `deliver` on the event loop, until cancelled or either raises.

    `fetch` needs a thread because even the engine's `_async` getters block on a remote call.
    """
    loop, stopped = asyncio.get_running_loop(), threading.Event()
    results: asyncio.Queue[T | Exception] = asyncio.Queue()

    def fetch_until_stopped() -> None:
        while not stopped.is_set():
            result: T | Exception
            try:
                result = fetch()
            except Exception as error:
                result = error
            with suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(results.put_nowait, result)
            stopped.wait(interval_s)

    # Use a daemon thread. A call to a dead engine may never return, and the event loop's own
    # thread pool would wait for it at exit.
    threading.Thread(target=fetch_until_stopped, daemon=True).start()
    try:
        while not isinstance(result := await results.get(), Exception):
            deliver(result)
        raise result
    finally:
        stopped.set()


class CacheEventConverter:
    """Converts the engine's KV cache events to dyn's, for every data-parallel rank."""

    def __init__(self, ranks: int, page_size: int) -> None:
        self._ranks = [_RankEventConverter(page_size) for _ in range(ranks)]
        self.translators = [rank.translator for rank in self._ranks]
        self.block_size = self.translators[0].block_size

    def convert(self, events: Iterable[Mapping[str, Any]]) -> dict[int, list[CacheEvent]]:
        """Return dyn's events by rank, leaving out the ranks that have none."""
        by_rank: defaultdict[int, list[CacheEvent]] = defaultdict(list)
        for event in events:
            dp_rank = event.get("attention_dp_rank") or 0
            for converted in self._ranks[dp_rank].convert(event):
                by_rank[dp_rank].append(converted)
        return by_rank


class _RankEventConverter:
    """Converts one rank's events, and clears the rank's cache state when events were lost."""

    def __init__(self, page_size: int) -> None:
        self.translator = HashTranslator(page_size)
        self._page_size = page_size
        self._next_id: int | None = None
        self._window: int | None = None
        self._warned = False

    def convert(self, event: Mapping[str, Any]) -> Iterator[CacheEvent]:
        if self._next_id not in (None, event["event_id"]):
            log.warning(
                "KV cache events were lost, so the router forgets what this rank has cached. "
                "Raise kv_cache_config.event_buffer_max_size."
            )
            yield self.translator.clear()
        self._next_id = event["event_id"] + 1

        # Layers with different attention windows report separately. Follow only the widest
        # window, which caches whole prefixes.
        window, data = event.get("window_size") or 0, event["data"]
        if self._window is None or window > self._window:
            if self._window is not None:
                yield self.translator.clear()
            self._window = window
        if window < self._window:
            return
        if data["type"] == "stored":
            yield from self._store(data)
        elif data["type"] == "removed":
            removals = (self.translator.remove(data["block_hashes"], tier) for tier in TIERS)
            yield from (removed for removed in removals if removed.hashes)
        elif data["type"] == "updated" and data.get("cache_level"):
            level = data["cache_level"]
            old, new = TIERS[level["old_value"]], TIERS[level["new_value"]]
            if old != new:
                yield self.translator.copy([data["block_hash"]], new)
                yield self.translator.remove([data["block_hash"]], old)

    def _store(self, data: Mapping[str, Any]) -> Iterator[CacheEvent]:
        """Convert the full blocks. A partial last block is skipped, and so is its later removal."""
        full = list(takewhile(lambda b: len(b["tokens"]) >= self._page_size, data["blocks"]))
        if not full:
            return
        stored = self.translator.store(
            [block["block_hash"] for block in full],
            data["parent_hash"],
            [token["token_id"] for block in full for token in block["tokens"]],
            full[0].get("cache_salt", data.get("cache_salt")),
            tier=TIERS[full[0].get("cache_level") or 0],
        )
        if stored:
            yield stored
        elif not self._warned:
            self._warned = True
            log.warning(
                "Some cached blocks cannot be placed in a known prefix, so the router will not see "
                "them."
            )


class LoadTracker:
    """Tracks each rank's running and waiting requests.

    The counts come from the engine's iteration statistics. Without those, every request that dyn
    has submitted and not finished counts as running.
    """

    def __init__(self, ranks: int, *, has_statistics: bool) -> None:
        self._has_statistics = has_statistics
        self._open_requests = [0] * ranks
        self._counts = [(0, 0)] * ranks
        self._speculation: Speculation | None = None

    @contextmanager
    def track_request(self, dp_rank: int) -> Iterator[None]:
        self._open_requests[dp_rank] += 1
        try:
            yield
        finally:
            self._open_requests[dp_rank] -= 1

    def record(self, steps: Iterable[Mapping[str, Any]]) -> None:
        """Apply the statistics that are new since the last call: one row for each step and rank."""
        latest = {}
        for step in steps:
            latest[step.get("attentionDpRank") or 0] = step
            # With several ranks, each one's row repeats the first rank's drafts.
            drafts = step.get("specDecodingStats")
            if drafts and len(self._open_requests) == 1:
                new = Speculation(*(drafts[name] for name in _SPECULATION_KEYS))
                self._speculation = (self._speculation or Speculation()) + new
        for dp_rank, open_requests in enumerate(self._open_requests):
            if dp_rank in latest:
                self._counts[dp_rank] = _count_requests(latest[dp_rank])
            elif not open_requests:  # an idle engine runs no step, so it reports no row
                self._counts[dp_rank] = 0, 0

    def get_loads(self) -> list[RankLoad]:
        if not self._has_statistics:
            return [RankLoad(running) for running in self._open_requests]
        return [RankLoad(*counts, self._speculation) for counts in self._counts]


def _count_requests(step: Mapping[str, Any]) -> tuple[int, int]:
    """Count running and waiting requests. The ranks' shared queue is in the first rank's row."""
    batch = step.get("inflightBatchingStats") or {}
    if all(name in batch for name in (*_RUNNING_KEYS, *_WAITING_KEYS)):
        running = sum(batch[name] for name in _RUNNING_KEYS)
        return running, sum(batch[name] for name in _WAITING_KEYS)
    return step.get("numActiveRequests", 0), step.get("numQueuedRequests", 0)
