"""An engine's view of its space on disk, which never makes the engine wait for the disk.

`DiskTier` keeps the space's keys in memory, so a lookup does no I/O. Reads run on a small thread
pool, and return futures. One writer thread does everything that touches the index, in order. When
it has no job, that thread polls the index every 0.1 s for what other processes wrote or evicted,
and publishes the changes as KV events.

A disk that fails costs cache hits, and never a request. Errors are counted and logged, and a
damaged block is a miss. After 2 s without progress the disk is *stalled*, and callers stop using it
until the pending operation completes.
"""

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
from dyn_cli.kvcache.disk.block_file import NO_HASH, BlockHeader, DamagedBlock
from dyn_cli.kvcache.disk.identity import compute_space_id
from dyn_cli.kvcache.disk.index import compute_footprint
from dyn_cli.kvcache.disk.store import DISK_ERRORS, DiskStore
from dyn_cli.kvcache.events.publisher import TierEventPublisher

log = logging.getLogger(__name__)

_READER_THREADS = 4
_POLL_INTERVAL_S = 0.1
_STALL_TIMEOUT_S = 2
_CLOSE_TIMEOUT_S = 3
_WARNING_INTERVAL_S = 60


class DiskTier:
    """Reads and writes the blocks of one space, by key. Any thread may call it."""

    def __init__(
        self,
        config: OffloadConfig,
        layout: Mapping[str, object],
        block_bytes: int,
        publisher: TierEventPublisher,
        files_per_block: int = 1,
    ) -> None:
        """Open the space that `config.identity` and `layout` describe together.

        `block_bytes` is the payload of one file. `files_per_block` is above 1 if every parallel
        rank writes its part of a block to a space of its own, as under SGLang.
        """
        assert config.disk_dir
        self._store = DiskStore(config.disk_dir)
        self._space = compute_space_id({**config.identity, **layout})
        self._about = {**config.identity, **layout, "model": config.model}
        self._block_bytes = block_bytes
        self._publisher = publisher
        footprint = compute_footprint(block_bytes) * files_per_block
        self._limit_bytes = config.disk.blocks * footprint or config.disk.bytes
        self.capacity_blocks = self._limit_bytes // footprint
        if not self.capacity_blocks:
            raise ConfigError(
                f"--dyn-kv-disk-size is too small: one block takes {format_size(footprint)}. "
                "Raise it."
            )
        publisher.add_stats("disk", capacity_blocks=self.capacity_blocks)
        self.last_read_s = float(_STALL_TIMEOUT_S)
        """How long the latest read took. Before the first, the disk is assumed to be slow."""

        self._lock = threading.Lock()  # guards changes to the next four
        self._router_hashes: dict[bytes, bytes] = {}  # of every block in the space, by key
        self._keys_being_read: list[bytes] = []
        self._touched_keys: set[bytes] = set()
        self._read_progress_at = 0.0
        self._job_started_at = math.inf  # infinite while the writer thread is idle
        self._was_stalled = False
        self._warned_at = -math.inf
        self._readers = ThreadPoolExecutor(_READER_THREADS, "dyn-disk-reader")
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None means stop
        self._run_job(self._sync_with_index)
        self._run_job(self._warn_if_over_limit)
        self._writer = threading.Thread(target=self._run_jobs, name="dyn-disk-writer", daemon=True)
        self._writer.start()

    def __contains__(self, key: bytes) -> bool:
        return key in self._router_hashes

    def get_router_hash(self, key: bytes) -> bytes:
        """Return a block's router hash, or `NO_HASH` if the block or its hash is unknown."""
        return self._router_hashes.get(key, NO_HASH)

    @property
    def is_stalled(self) -> bool:
        """Whether the reads or the writer thread are stuck. A new stall counts as an error."""
        reading_since = self._read_progress_at if self._keys_being_read else math.inf
        waiting_since = min(self._job_started_at, reading_since)
        is_stalled = time.monotonic() - waiting_since > _STALL_TIMEOUT_S
        if is_stalled and not self._was_stalled:
            self._report_error(TimeoutError(f"the disk has not responded for {_STALL_TIMEOUT_S} s"))
        self._was_stalled = is_stalled
        return is_stalled

    def read(self, key: bytes, payload: Sequence[memoryview]) -> Future[bool]:
        """Start reading a block. The result is True if `payload` then holds its verified bytes."""
        with self._lock:
            if not self._keys_being_read:
                self._read_progress_at = time.monotonic()
            self._keys_being_read.append(key)
        return self._readers.submit(self._read_block, key, payload)

    def write(
        self,
        key: bytes,
        parent: bytes,
        router_hash: bytes,
        payload: Sequence[memoryview],
        *,
        needs_parent: bool = True,
    ) -> Future[bool]:
        """Queue a block for writing. The result says whether the block is on disk afterwards.

        Blocks are written in the order of the calls. `payload` must not change until the result is
        set. With `needs_parent`, a block is dropped if its parent is not on disk by its turn.
        """
        header = BlockHeader(self._space, key, parent, router_hash, self._block_bytes)
        result = Future[bool]()

        def write_unless_present() -> None:
            try:
                if key in self:
                    return
                if needs_parent and parent != NO_HASH and parent not in self:
                    self._publisher.add_stats("disk", dropped_blocks=1)
                else:
                    self._write_block(header, payload)
            finally:
                result.set_result(key in self)

        self._jobs.put(write_unless_present)
        return result

    def touch(self, key: bytes) -> None:
        """Mark a prefix as used, by its last block. Parents always outlive their children."""
        with self._lock:
            self._touched_keys.add(key)

    def close(self) -> None:
        """Stop the threads, after giving the queued writes a few seconds to finish."""
        self._jobs.put(None)
        self._writer.join(_CLOSE_TIMEOUT_S)
        self._readers.shutdown(wait=False)

    # The reader threads

    def _read_block(self, key: bytes, payload: Sequence[memoryview]) -> bool:
        started, router_hash = time.monotonic(), self.get_router_hash(key)
        try:
            block_file.read_payload(self._store.get_path((self._space, key)), payload)
        except (DamagedBlock, OSError) as error:
            # Hide the block at once. The writer thread then either deletes or restores it.
            self._apply_changes({key: None})
            self._jobs.put(partial(self._discard_or_restore, key, router_hash))
            if not isinstance(error, FileNotFoundError):  # a missing file was just evicted
                self._report_error(error)
            return False
        finally:
            with self._lock:
                self._keys_being_read.remove(key)
                self.last_read_s = time.monotonic() - started
                self._read_progress_at = time.monotonic()
        self._publisher.record_load("disk", 1, self._block_bytes, time.monotonic() - started)
        return True

    # The writer thread

    def _run_jobs(self) -> None:
        while True:
            job: Callable[[], None] | None = self._sync_with_index
            with suppress(Empty):
                job = self._jobs.get(timeout=_POLL_INTERVAL_S)
            self._job_started_at = time.monotonic()
            self._run_job(job or self._sync_with_index)  # a last sync saves the pending touches
            self._job_started_at = math.inf
            if job is None:
                self._store.close()
                return

    def _run_job(self, job: Callable[[], None]) -> None:
        try:
            job()
        except DISK_ERRORS as error:
            self._report_error(error)

    def _write_block(self, header: BlockHeader, payload: Sequence[memoryview]) -> None:
        self._sync_with_index()  # so that eviction knows which blocks were just used
        with self._lock:
            being_read = [(self._space, key) for key in self._keys_being_read]
        started = time.monotonic()
        if self._store.write_block(header, payload, self._about, self._limit_bytes, being_read):
            self._publisher.record_save("disk", 1, self._block_bytes, time.monotonic() - started)
        else:
            self._publisher.add_stats("disk", dropped_blocks=1)
        self._sync_with_index()

    def _discard_or_restore(self, key: bytes, router_hash: bytes) -> None:
        if not self._store.discard_if_damaged((self._space, key)):
            self._apply_changes({key: router_hash})

    def _sync_with_index(self) -> None:
        """Learn what any process has written or evicted, and record which blocks were used here."""
        router_hashes, is_snapshot = self._store.poll_changes(self._space)
        with self._lock:
            touched_keys, self._touched_keys = self._touched_keys, set()
            removed_unless_listed = dict.fromkeys(self._router_hashes if is_snapshot else ())
        self._apply_changes(removed_unless_listed | router_hashes)
        if touched_keys:
            self._store.touch([(self._space, key) for key in touched_keys])

    def _warn_if_over_limit(self) -> None:
        stored_bytes = self._store.count_used_bytes()
        if stored_bytes > self._limit_bytes:
            log.warning(
                "The disk cache in %s holds %s, but this server's limit is %s, so its first write "
                "will evict the excess. Raise --dyn-kv-disk-size to keep those blocks.",
                self._store.root.parent,
                format_size(stored_bytes),
                format_size(self._limit_bytes),
            )

    # Any thread

    def _apply_changes(self, router_hashes: Mapping[bytes, bytes | None]) -> None:
        """Update the keys in memory and publish KV events. A value of None removes its key."""
        stored, removed = [], []
        with self._lock:
            for key, router_hash in router_hashes.items():
                if router_hash is None:
                    removed.append(self._router_hashes.pop(key, NO_HASH))
                elif key not in self._router_hashes:
                    self._router_hashes[key] = router_hash
                    stored.append(router_hash)
            for event_type, changed in ((BlocksRemoved, removed), (BlocksStored, stored)):
                hashes = [BlockHash(value) for value in changed if value != NO_HASH]
                if hashes:
                    self._publisher.publish(event_type(hashes, "disk"))

    def _report_error(self, error: Exception) -> None:
        """Count an error, and log it unless another was logged within the last minute."""
        self._publisher.add_stats("disk", errors=1)
        if time.monotonic() - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning(
                "The disk cache in %s failed: %s. Responses are not affected, but cache hits are "
                "lost. If this repeats, check the disk and run `dyn cache --verify` on it.",
                self._store.root.parent,
                "a block file is damaged" if isinstance(error, DamagedBlock) else error,
            )
