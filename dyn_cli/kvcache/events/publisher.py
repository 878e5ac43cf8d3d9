"""Carries the tiers' events and counts to the worker, from whichever process has the tiers."""

import copy
import socket
import threading
from collections import defaultdict
from contextlib import suppress

from dyn_cli.core.blocks import CacheEvent, CacheTier
from dyn_cli.core.kv_offload import OffloadConfig, TierReport, TierStats
from dyn_cli.ipc.channel import encode_frame

REPORTS = "reports"


class TierEventPublisher:
    """Any thread may call it, and none waits. An idle engine takes no steps, so it has its own."""

    def __init__(self, offload: OffloadConfig, dp_rank: int) -> None:
        self._address = offload.path(REPORTS)
        self._dp_rank = dp_rank
        self._changed = threading.Condition()
        self._events: list[CacheEvent] = []
        self._stats: defaultdict[CacheTier, TierStats] = defaultdict(TierStats)
        self._has_news = True
        self._is_open = False

    def start(self) -> None:
        """The first report tells the worker that the tiers are ready."""
        self._is_open = True
        threading.Thread(target=self._send, name="dyn-reporter", daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()

    def publish(self, event: CacheEvent) -> None:
        with self._changed:
            self._events.append(event)
            self._has_news = True
            self._changed.notify()

    def count(self, tier: CacheTier, **amounts: float) -> None:
        with self._changed:
            stats = self._stats[tier]
            for name, amount in amounts.items():
                setattr(stats, name, getattr(stats, name) + amount)
            self._has_news = True
            self._changed.notify()

    def loaded(self, tier: CacheTier, blocks: int, block_bytes: int, seconds: float) -> None:
        self.count(
            tier, loaded_blocks=blocks, loaded_bytes=blocks * block_bytes, load_seconds=seconds
        )

    def saved(self, tier: CacheTier, blocks: int, block_bytes: int, seconds: float) -> None:
        self.count(
            tier, saved_blocks=blocks, saved_bytes=blocks * block_bytes, save_seconds=seconds
        )

    def _send(self) -> None:
        # If the worker has gone, this process is about to follow it.
        with socket.socket(socket.AF_UNIX) as worker, suppress(OSError):
            worker.connect(self._address)
            while report := self._next():
                worker.sendall(encode_frame(report))

    def _next(self) -> TierReport | None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_news or not self._is_open)
            if not self._has_news:
                return None
            events, self._events, self._has_news = self._events, [], False
            stats = {tier: copy.copy(stats) for tier, stats in self._stats.items()}
        return TierReport(self._dp_rank, events, stats)


class NullPublisher(TierEventPublisher):
    """For a rank whose news another one gives."""

    def publish(self, event: CacheEvent) -> None:
        pass

    def start(self) -> None:
        pass
