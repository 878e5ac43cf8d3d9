"""One engine's part of a folder. Its threads keep the disk's delays and errors from the engine."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from dyn_cli.core.blocks import BlockHash, BlocksRemoved, BlocksStored
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.sizes import format_size
from dyn_cli.kvcache.disk import block_file
from dyn_cli.kvcache.disk.block_file import NO_HASH, Damaged, Header
from dyn_cli.kvcache.disk.identity import compute_space_id
from dyn_cli.kvcache.disk.index import footprint
from dyn_cli.kvcache.disk.store import DISK_ERRORS, DiskStore
from dyn_cli.kvcache.events.publisher import TierEventPublisher

log = logging.getLogger(__name__)

_READERS = 4
_FOLLOW_INTERVAL_S = 0.1
_STALL_S = 2
_CLOSE_S = 3
_WARNING_INTERVAL_S = 60


class DiskTier:
    """Any thread may call it."""

    def __init__(
        self,
        offload: OffloadConfig,
        layout: Mapping[str, object],
        block_bytes: int,
        reporter: TierEventPublisher,
        files_per_block: int = 1,
    ) -> None:
        assert offload.disk_dir
        self._folder = DiskStore(offload.disk_dir)
        self._space = compute_space_id({**offload.identity, **layout})
        self._about = {**offload.identity, **layout, "model": offload.model}
        self._block_bytes = block_bytes
        self._reporter = reporter
        each = footprint(block_bytes) * files_per_block
        self._limit_bytes = offload.disk.blocks * each or offload.disk.bytes
        self.capacity_blocks = self._limit_bytes // each
        if not self.capacity_blocks:
            raise ConfigError(
                f"--dyn-kv-disk-size holds no block, since one takes {format_size(each)}. Raise it."
            )
        reporter.count("disk", capacity_blocks=self.capacity_blocks)
        self.seconds_per_read = float(_STALL_S)
        """As last measured. Until then, the disk counts as slow."""

        self._lock = threading.Lock()
        self._labels: dict[bytes, bytes] = {}  # by key, of every block that is there
        self._reading: list[bytes] = []
        self._touched: set[bytes] = set()
        self._progress_at = 0.0
        self._job_started_at = math.inf
        self._was_stalled = False
        self._warned_at = -math.inf
        self._readers = ThreadPoolExecutor(_READERS, "dyn-disk-reader")
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._attempt(self._catch_up)
        self._attempt(self._warn_of_excess)
        self._writer = threading.Thread(target=self._work, name="dyn-disk-writer", daemon=True)
        self._writer.start()

    def __contains__(self, key: bytes) -> bool:
        return key in self._labels

    def label(self, key: bytes) -> bytes:
        return self._labels.get(key, NO_HASH)

    @property
    def is_stalled(self) -> bool:
        waiting_since = min(self._job_started_at, self._progress_at if self._reading else math.inf)
        stalled = time.monotonic() - waiting_since > _STALL_S
        if stalled and not self._was_stalled:
            self._complain(TimeoutError(f"it has not answered for {_STALL_S} s"))
        self._was_stalled = stalled
        return stalled

    def read(self, key: bytes, payload: Sequence[memoryview]) -> Future[bool]:
        """True once `payload` holds the very bytes that were written."""
        with self._lock:
            if not self._reading:
                self._progress_at = time.monotonic()
            self._reading.append(key)
        return self._readers.submit(self._read, key, payload)

    def write(
        self,
        key: bytes,
        parent: bytes,
        label: bytes,
        payload: Sequence[memoryview],
        *,
        needs_parent: bool = True,
    ) -> Future[bool]:
        """Blocks are written in the order given. `payload` must not change until the result."""
        header, result = Header(self._space, key, parent, label, self._block_bytes), Future[bool]()

        def job() -> None:
            try:
                if key in self:
                    return
                if needs_parent and parent != NO_HASH and parent not in self:
                    self._reporter.count("disk", dropped_blocks=1)
                else:
                    self._write(header, payload)
            finally:
                result.set_result(key in self)

        self._jobs.put(job)
        return result

    def touch(self, key: bytes) -> None:
        """The last block of a chain is enough: none is evicted before those that continue it."""
        with self._lock:
            self._touched.add(key)

    def close(self) -> None:
        """Gives the writes that are queued a moment to finish."""
        self._jobs.put(None)
        self._writer.join(_CLOSE_S)
        self._readers.shutdown(wait=False)

    def _read(self, key: bytes, payload: Sequence[memoryview]) -> bool:
        started, label = time.monotonic(), self.label(key)
        try:
            block_file.read(self._folder.path((self._space, key)), payload)
        except (Damaged, OSError) as error:
            self._note({key: None})
            self._jobs.put(partial(self._heal, key, label))
            if not isinstance(error, FileNotFoundError):  # that one was evicted a moment ago
                self._complain(error)
            return False
        finally:
            with self._lock:
                self._reading.remove(key)
                self.seconds_per_read = time.monotonic() - started
                self._progress_at = time.monotonic()
        self._reporter.loaded("disk", 1, self._block_bytes, time.monotonic() - started)
        return True

    def _work(self) -> None:
        while True:
            job: Callable[[], None] | None = self._catch_up
            with suppress(Empty):
                job = self._jobs.get(timeout=_FOLLOW_INTERVAL_S)
            self._job_started_at = time.monotonic()
            self._attempt(job or self._catch_up)
            self._job_started_at = math.inf
            if job is None:
                return self._folder.close()

    def _write(self, header: Header, payload: Sequence[memoryview]) -> None:
        self._catch_up()
        with self._lock:
            spared = [(self._space, key) for key in self._reading]
        started = time.monotonic()
        if self._folder.store(header, payload, self._about, self._limit_bytes, spared):
            self._reporter.saved("disk", 1, self._block_bytes, time.monotonic() - started)
        else:
            self._reporter.count("disk", dropped_blocks=1)
        self._catch_up()

    def _warn_of_excess(self) -> None:
        if (stored := self._folder.total_bytes()) > self._limit_bytes:
            log.warning(
                "%s holds %s, and this launch allows %s. Its first save evicts the rest.",
                *(self._folder.root.parent, format_size(stored), format_size(self._limit_bytes)),
            )

    def _heal(self, key: bytes, label: bytes) -> None:
        if not self._folder.discard_if_damaged((self._space, key)):
            self._note({key: label})

    def _catch_up(self) -> None:
        """Tells the folder what was used, and learns what anyone has written or evicted."""
        labels, is_complete = self._folder.changes(self._space)
        with self._lock:
            touched, self._touched = self._touched, set()
            known = list(self._labels) if is_complete else ()
        self._note(dict.fromkeys(known) | labels)
        if touched:
            self._folder.touch([(self._space, key) for key in touched])

    def _note(self, labels: Mapping[bytes, bytes | None]) -> None:
        stored, removed = [], []
        with self._lock:
            for key, label in labels.items():
                if label is None:
                    removed.append(self._labels.pop(key, NO_HASH))
                elif key not in self._labels:
                    self._labels[key] = label
                    stored.append(label)
            for kind, found in ((BlocksRemoved, removed), (BlocksStored, stored)):
                if hashes := [BlockHash(label) for label in found if label != NO_HASH]:
                    self._reporter.publish(kind(hashes, "disk"))

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            job()
        except DISK_ERRORS as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        self._reporter.count("disk", errors=1)
        if time.monotonic() - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning(
                "The disk cache in %s failed: %s. It costs cache hits, but no answers.",
                self._folder.root.parent,
                "a block was damaged" if isinstance(error, Damaged) else error,
            )
