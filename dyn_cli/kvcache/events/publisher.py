"""Sends the KV events and counters of the host and disk tiers to the worker process.

The tiers live wherever the engine's scheduler does, which is often a subprocess of the worker. So
they report over a Unix socket on which the worker listens. A background thread does the sending,
because the tiers also change while the engine is idle and takes no steps. Whatever accumulates
during one send goes out together in the next `TierReport`.
"""

import copy
import socket
import threading
from collections import defaultdict
from contextlib import suppress

from dyn_cli.core.blocks import CacheEvent, CacheTier
from dyn_cli.core.kv_offload import OffloadConfig, TierReport, TierStats
from dyn_cli.ipc.channel import encode_frame

REPORT_SOCKET_NAME = "reports"
"""The name of the worker's socket, for `OffloadConfig.path`."""


class TierEventPublisher:
    """Publishes for one data-parallel rank. Any thread may call it, and no call waits for I/O."""

    def __init__(self, config: OffloadConfig, dp_rank: int) -> None:
        self._address = config.path(REPORT_SOCKET_NAME)
        self._dp_rank = dp_rank
        self._changed = threading.Condition()
        self._events: list[CacheEvent] = []
        self._stats: defaultdict[CacheTier, TierStats] = defaultdict(TierStats)
        self._has_unsent_changes = True
        self._is_open = False

    def start(self) -> None:
        """Start sending. The first report tells the worker that the tiers are ready."""
        self._is_open = True
        threading.Thread(target=self._send_reports, name="dyn-kv-publisher", daemon=True).start()

    def close(self) -> None:
        """Let the sending thread end, once it has sent what is pending."""
        with self._changed:
            self._is_open = False
            self._changed.notify()

    def publish(self, event: CacheEvent) -> None:
        with self._changed:
            self._events.append(event)
            self._has_unsent_changes = True
            self._changed.notify()

    def add_stats(self, tier: CacheTier, **amounts: float) -> None:
        """Add each amount to the field of that name in the tier's `TierStats`."""
        with self._changed:
            stats = self._stats[tier]
            for name, amount in amounts.items():
                setattr(stats, name, getattr(stats, name) + amount)
            self._has_unsent_changes = True
            self._changed.notify()

    def record_load(self, tier: CacheTier, blocks: int, block_bytes: int, seconds: float) -> None:
        self.add_stats(
            tier, loaded_blocks=blocks, loaded_bytes=blocks * block_bytes, load_seconds=seconds
        )

    def record_save(self, tier: CacheTier, blocks: int, block_bytes: int, seconds: float) -> None:
        self.add_stats(
            tier, saved_blocks=blocks, saved_bytes=blocks * block_bytes, save_seconds=seconds
        )

    def _send_reports(self) -> None:
        # A socket error means that the worker has exited, and this process is about to end too.
        with socket.socket(socket.AF_UNIX) as worker, suppress(OSError):
            worker.connect(self._address)
            while report := self._wait_for_report():
                worker.sendall(encode_frame(report))

    def _wait_for_report(self) -> TierReport | None:
        """Return the next report, or None once the publisher is closed and has nothing to send."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_unsent_changes or not self._is_open)
            if not self._has_unsent_changes:
                return None
            events, self._events, self._has_unsent_changes = self._events, [], False
            stats = {tier: copy.copy(stats) for tier, stats in self._stats.items()}
        return TierReport(self._dp_rank, events, stats)


class NullPublisher(TierEventPublisher):
    """Sends nothing. Under SGLang each parallel rank has a disk tier, but only one reports."""

    def publish(self, event: CacheEvent) -> None:
        pass

    def start(self) -> None:
        pass
