"""The part in each tensor- or pipeline-parallel rank. It moves bytes as the leader's plans say."""

import logging
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Protocol

from dyn_cli.core.errors import ConfigError, ErrorInfo, LinkError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.ipc.channel import encode_frame, receive_blocking
from dyn_cli.kvcache.offload.protocol import (
    BlockTransfer,
    Done,
    HostAllocation,
    RankReport,
    TransferPlan,
    rank_address,
)

log = logging.getLogger(__name__)

PendingCopy = Callable[[], None]
"""What is left of a copy. It runs on another thread, and returns once the bytes have arrived."""


class DeviceCache(Protocol):
    """One rank's share of the engine's blocks."""

    @property
    def block_bytes(self) -> int: ...

    @property
    def layout(self) -> str:
        """Differs between any two caches that could not use each other's bytes."""

    def attach(self, host: memoryview) -> None:
        """Slot `n` is the `block_bytes` from `n * block_bytes`."""

    def load(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        """Whatever the calling thread computes next must see the bytes."""

    def load_in_background(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        """The bytes are there once the result has returned. Nothing may use the blocks before."""

    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        """Of the bytes as they are after what the calling thread has computed so far."""


class TransferWorker:
    def __init__(self, offload: OffloadConfig, dp_rank: int, rank: int, cache: DeviceCache) -> None:
        """Does not wait for the leader, which an engine may make only after its ranks."""
        self._cache = cache
        self._copier = ThreadPoolExecutor(1, "dyn-copier")
        self._loader = ThreadPoolExecutor(1, "dyn-loader")  # so that no load waits behind a save
        self._saves: dict[int, Future[bool]] = {}
        self._sending = threading.Lock()
        self._leader: socket.socket | None = None
        listener = socket.create_server(rank_address(offload, dp_rank, rank), family=socket.AF_UNIX)
        threading.Thread(target=self._meet, args=(listener,), name="dyn-rank", daemon=True).start()

    def settle(self, plan: TransferPlan) -> None:
        """Before the step writes to any block. A save that has not begun is dropped."""
        for number in plan.settle:
            if save := self._saves.pop(number, None):
                if save.cancel():
                    self._tell(Done(number, ok=False))
                else:
                    wait([save])

    def load(self, plan: TransferPlan) -> None:
        """Before the forward pass."""
        if load := plan.load:
            started = time.monotonic()
            rest = self._cache.load(load.device_blocks, load.host_slots)
            self._copier.submit(self._finish, load.number, rest, time.monotonic() - started)

    def load_in_background(self, load: BlockTransfer) -> Future[bool]:
        """Start a load that runs beside the engine's steps. Call `settle` for its plan first.

        The result is False if the copy failed.
        """
        rest = self._cache.load_in_background(load.device_blocks, load.host_slots)
        return self._loader.submit(self._finish, load.number, rest)

    def save(self, plan: TransferPlan) -> None:
        """After the forward pass. It does not wait for the copy."""
        if save := plan.save:
            self._saves = {number: f for number, f in self._saves.items() if not f.done()}
            rest = self._cache.save(save.device_blocks, save.host_slots)
            self._saves[save.number] = self._copier.submit(self._finish, save.number, rest)

    def saves_so_far(self) -> Future[None]:
        """Is done once they all are."""
        return self._copier.submit(lambda: None)

    def close(self) -> None:
        self._loader.shutdown()
        self._copier.shutdown()
        if self._leader:
            self._leader.close()

    def _meet(self, listener: socket.socket) -> None:
        with listener:
            self._leader, _ = listener.accept()
        with suppress(LinkError, OSError, ValueError):  # the leader gave up, and says why
            self._tell(RankReport(self._cache.block_bytes, self._cache.layout))
            _, (descriptor,), _, _ = socket.recv_fds(self._leader, 1, 1)
            try:
                self._tell(self._attach(descriptor, receive_blocking(self._leader, HostAllocation)))
            finally:
                os.close(descriptor)

    def _attach(self, descriptor: int, grant: HostAllocation) -> ErrorInfo | None:
        size = grant.host_blocks * self._cache.block_bytes
        try:
            self._cache.attach(memoryview(mmap.mmap(descriptor, size, offset=grant.offset)))
        except Exception as error:  # or the leader would wait for ever
            return ErrorInfo.of(
                ConfigError(f"Cannot set the host tier up: {error}. Lower --dyn-kv-host-size.")
            )
        return None

    def _finish(self, number: int, rest: PendingCopy, seconds_so_far: float = 0) -> bool:
        started = time.monotonic()
        try:
            rest()
        except Exception:
            log.exception("A copy between the engine's cache and host memory failed.")
            self._tell(Done(number, ok=False))
            return False
        self._tell(Done(number, True, seconds_so_far + time.monotonic() - started))
        return True

    def _tell(self, message: RankReport | ErrorInfo | Done | None) -> None:
        assert self._leader
        with self._sending, suppress(OSError):  # it has shut down first
            self._leader.sendall(encode_frame(message))
