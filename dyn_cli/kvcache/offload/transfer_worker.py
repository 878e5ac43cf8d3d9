"""Carries out the scheduler's transfer plans in one tensor- or pipeline-parallel rank.

Around each step, the engine calls `settle`, then `load`, runs its forward pass, and calls `save`.
Each copy has two halves. The first runs on the engine's thread, and orders the copy among the
engine's kernels. The second, a `PendingCopy`, runs on a background thread, and reports to the
scheduler when the bytes have arrived. Only then may the scheduler reuse the host slots.

An engine supports offloading by implementing `DeviceCache`, or by using `TensorCache`.
"""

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
    HostAllocation,
    RankLayout,
    TransferPlan,
    TransferResult,
    get_rank_address,
)

log = logging.getLogger(__name__)

PendingCopy = Callable[[], None]
"""The rest of a copy. It is called on another thread, and returns once the bytes have arrived."""


class DeviceCache(Protocol):
    """One rank's part of the engine's KV cache. A copy pairs each block with the slot beside it."""

    @property
    def block_bytes(self) -> int:
        """The size of this rank's part of one block."""

    @property
    def layout(self) -> str:
        """A description that differs between any two caches that cannot use each other's bytes."""

    def attach(self, host: memoryview) -> None:
        """Take the host memory, in which slot `n` starts at byte `n * block_bytes`."""

    def load(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        """Copy slots to blocks, so that whatever the calling thread computes next sees them."""

    def load_in_background(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        """Copy slots to blocks. Nothing may use the blocks until the result has returned."""

    def save(self, blocks: Sequence[int], slots: Sequence[int]) -> PendingCopy:
        """Copy blocks to slots, as they are after all that the calling thread has computed."""


class TransferWorker:
    """Runs one rank's copies, and reports each result to the `OffloadScheduler`."""

    def __init__(self, config: OffloadConfig, dp_rank: int, rank: int, cache: DeviceCache) -> None:
        """Listen for the scheduler in the background: an engine may create it after its ranks."""
        self._cache = cache
        self._copy_thread = ThreadPoolExecutor(1, "dyn-kv-copy")
        # Background loads have their own thread, so that no request waits behind a save.
        self._load_thread = ThreadPoolExecutor(1, "dyn-kv-load")
        self._saves: dict[int, Future[bool]] = {}  # by transfer number
        self._send_lock = threading.Lock()
        self._scheduler_socket: socket.socket | None = None
        address = get_rank_address(config, dp_rank, rank)
        listener = socket.create_server(address, family=socket.AF_UNIX)
        threading.Thread(
            target=self._accept_scheduler, args=(listener,), name="dyn-kv-handshake", daemon=True
        ).start()

    def settle(self, plan: TransferPlan) -> None:
        """End the saves whose blocks this step overwrites. Call this before the step writes any.

        A save that has not started is cancelled, and one that has started is waited for.
        """
        for number in plan.settle:
            save = self._saves.pop(number, None)
            if save is None:
                continue
            if save.cancel():
                self._send(TransferResult(number, ok=False))
            else:
                wait([save])

    def load(self, plan: TransferPlan) -> None:
        """Load the plan's blocks. Call this before the forward pass."""
        load = plan.load
        if load:
            started = time.monotonic()
            copy = self._cache.load(load.device_blocks, load.host_slots)
            elapsed_s = time.monotonic() - started
            self._copy_thread.submit(self._finish_copy, load.number, copy, elapsed_s)

    def load_in_background(self, load: BlockTransfer) -> Future[bool]:
        """Start a load that overlaps the engine's steps. Call `settle` for this step's plan first.

        The result is False if the copy failed.
        """
        copy = self._cache.load_in_background(load.device_blocks, load.host_slots)
        return self._load_thread.submit(self._finish_copy, load.number, copy)

    def save(self, plan: TransferPlan) -> None:
        """Start saving the plan's blocks, without waiting. Call this after the forward pass."""
        save = plan.save
        if save:
            self._saves = {n: future for n, future in self._saves.items() if not future.done()}
            copy = self._cache.save(save.device_blocks, save.host_slots)
            self._saves[save.number] = self._copy_thread.submit(
                self._finish_copy, save.number, copy
            )

    def watch_pending_saves(self) -> Future[None]:
        """Return a future that completes once every save that was started so far has ended."""
        return self._copy_thread.submit(lambda: None)

    def close(self) -> None:
        """Wait for the copies in flight, and disconnect from the scheduler."""
        self._load_thread.shutdown()
        self._copy_thread.shutdown()
        if self._scheduler_socket:
            self._scheduler_socket.close()

    def _accept_scheduler(self, listener: socket.socket) -> None:
        """Run the rank's side of the startup exchange that `protocol` describes."""
        with listener:
            self._scheduler_socket, _ = listener.accept()
        # If the scheduler hangs up, it has failed to start, and reports the reason itself.
        with suppress(LinkError, OSError, ValueError):
            self._send(RankLayout(self._cache.block_bytes, self._cache.layout))
            _, (descriptor,), _, _ = socket.recv_fds(self._scheduler_socket, 1, 1)
            try:
                allocation = receive_blocking(self._scheduler_socket, HostAllocation)
                self._send(self._map_host_memory(descriptor, allocation))
            finally:
                os.close(descriptor)

    def _map_host_memory(self, descriptor: int, allocation: HostAllocation) -> ErrorInfo | None:
        size = allocation.host_blocks * self._cache.block_bytes
        try:
            self._cache.attach(memoryview(mmap.mmap(descriptor, size, offset=allocation.offset)))
        except Exception as error:  # the scheduler needs a reply, whatever went wrong
            message = f"Cannot map or pin the KV cache's host memory: {error}."
            return ErrorInfo.from_error(ConfigError(f"{message} Lower --dyn-kv-host-size."))
        return None

    def _finish_copy(self, number: int, copy: PendingCopy, elapsed_s: float = 0) -> bool:
        started = time.monotonic()
        try:
            copy()
        except Exception:
            log.exception("Copying KV blocks between the engine's cache and host memory failed.")
            self._send(TransferResult(number, ok=False))
            return False
        self._send(TransferResult(number, ok=True, seconds=elapsed_s + time.monotonic() - started))
        return True

    def _send(self, message: RankLayout | ErrorInfo | TransferResult | None) -> None:
        assert self._scheduler_socket
        with self._send_lock, suppress(OSError):  # the scheduler may have shut down first
            self._scheduler_socket.sendall(encode_frame(message))
