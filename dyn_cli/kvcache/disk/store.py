"""A size-limited directory of block files that any number of processes share.

Writers take turns under an exclusive lock on the directory. To store a block, a writer:

1. evicts least recently used leaves until the block fits, and adds the block to the index;
2. writes the block to the file `draft`;
3. renames `draft` to the block's name.

A file thus gets its name only when it is complete, so readers need no lock. A writer that is killed
can leave a row without a file, which is a cache miss. It cannot leave a block file that the size
limit does not count. Nothing is synced, so only a power cut can do that, and `reconcile` fixes it.

Users may delete the directory or its index at any time, and the index may be corrupt. Each locked
operation checks for that first, and rebuilds the index from the files that are left. The store
deletes only files whose names it would have chosen itself.
"""

import errno
import json
import re
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dyn_cli.kvcache.disk import block_file
from dyn_cli.kvcache.disk.block_file import BlockHeader, DamagedBlock
from dyn_cli.kvcache.disk.filesystem import (
    LOCK_POLL_INTERVAL_S,
    lock_directory,
    make_private,
    write_file,
)
from dyn_cli.kvcache.disk.index import (
    BlockId,
    DiskIndex,
    IndexChanges,
    SpaceUsage,
    compute_footprint,
)

ROOT_DIR_NAME = "dyn-kv-v1"
"""The subdirectory of `--dyn-kv-disk-dir` that holds all of dyn's files."""
DISK_ERRORS = (OSError, sqlite3.Error)
"""The exceptions that a `DiskStore` raises when the disk fails or its lock is not released."""
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)

_ABOUT_FILE = "about.json"
_BLOCK_PATH = re.compile(r"([0-9a-f]{32})/([0-9a-f]{32})\.kv")
_LOCK_TIMEOUT_S = 2
_BLOCKS_PER_BATCH = 500
# The last two are what a missing table and a short read give, after the file was truncated.
_CORRUPT_INDEX_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_IOERR_SHORT")


class DiskStore:
    """One process's handle on the directory. Only `get_path` is safe from several threads."""

    def __init__(self, directory: str | Path) -> None:
        self.root = Path(directory, ROOT_DIR_NAME)
        self._draft = self.root / "draft"
        self._index_path = self.root / "index.sqlite"
        self._index: DiskIndex | None = None
        self._index_inode: int | None = None

    def close(self) -> None:
        if self._index:
            self._index.close()
        self._index = None

    def get_path(self, block_id: BlockId) -> Path:
        space, key = block_id
        return self.root / space.hex() / f"{key.hex()}.kv"

    # Serving

    def write_block(
        self,
        header: BlockHeader,
        payload: Sequence[memoryview],
        about: Mapping[str, object],
        limit_bytes: int,
        protected: Collection[BlockId] = (),
    ) -> bool:
        """Store a block, evicting others to keep the directory within `limit_bytes`.

        Return False if the block would fit only by evicting its own prefix or a `protected` block.
        `about` describes the block's space, and becomes `about.json` if the space is new.
        """
        block_id, footprint = (header.space, header.key), compute_footprint(header.payload_bytes)
        head = block_file.encode_header(header, payload)  # the checksum needs no lock
        protected = {(header.space, header.parent), *protected}

        def write_within(index: DiskIndex, max_bytes: int) -> bool:
            with index.transaction():
                if not self._evict_down_to(index, max_bytes - footprint, protected):
                    return False
                index.add(header, time.time())
            try:
                self._create_space(header.space, about)
                self._write_atomically(self.get_path(block_id), [head, *payload])
            except OSError:
                index.remove(block_id)
                self._draft.unlink(missing_ok=True)
                raise
            return True

        with self._lock_index() as index:
            if block_id in index:
                return True
            try:
                return write_within(index, limit_bytes)
            except OSError as error:
                # If the disk fills up before the limit is reached, still replace old blocks.
                if error.errno in DISK_FULL_ERRNOS and write_within(index, index.used_bytes):
                    return True
                raise

    def touch(self, block_ids: Collection[BlockId]) -> None:
        """Mark blocks as used just now."""
        with self._lock_index() as index, index.transaction():
            for block_id in block_ids:
                index.touch(block_id, time.time())

    def discard_if_damaged(self, block_id: BlockId) -> bool:
        """Verify a block that a reader failed on. Remove it and return True if it is damaged.

        Readers hold no lock, so the block may merely have been in the middle of being written.
        """
        with self._lock_index() as index:
            is_damaged = not block_file.is_valid(self.get_path(block_id))
            if is_damaged:
                self._remove_block(index, block_id)
        return is_damaged

    def poll_changes(self, space: bytes) -> IndexChanges:
        """Return what has changed in a space. This takes the lock only to open the index."""
        with self._delete_index_if_corrupt():
            if self._index and self._read_index_inode() == self._index_inode:
                return self._index.poll_changes(space)
        with self._lock_index() as index:
            return index.poll_changes(space)

    # Inspection and maintenance

    def check_writable(self) -> None:
        """Raise one of `DISK_ERRORS` unless a block can be written here."""
        with self._lock_index():
            try:
                write_file(self._draft, [bytes(compute_footprint(0))])
            finally:
                self._draft.unlink(missing_ok=True)

    def count_used_bytes(self) -> int:
        """Return the footprint of all blocks, whichever process wrote them."""
        with self._lock_index() as index:
            return index.used_bytes

    def list_spaces(self) -> list[SpaceUsage]:
        with self._lock_index() as index:
            return index.list_spaces()

    def read_about(self, space: bytes) -> object:
        """Return the contents of a space's `about.json`, or None if it cannot be read."""
        with suppress(OSError, ValueError):
            return json.loads((self.root / space.hex() / _ABOUT_FILE).read_bytes())
        return None

    def reconcile(self) -> list[BlockId]:
        """Index the files that a power cut left out of the index, and return all blocks."""
        with self._lock_index() as index:
            indexed = set(index.list_blocks())
        unindexed = [block_id for block_id in self._iter_block_files() if block_id not in indexed]
        for index, batch in self._iter_locked_batches(unindexed):
            still_unindexed = (block_id for block_id in batch if block_id not in index)
            for header, modified in self._read_headers(still_unindexed):
                index.add(header, modified)
        return [*indexed, *unindexed]

    def clear(self) -> None:
        """Remove all blocks. The index stays, since other processes may be using the directory."""
        for index, batch in self._iter_locked_batches(self.reconcile()):
            for block_id in batch:
                self._remove_block(index, block_id)
        with self._lock_index() as index:
            spaces_in_use = {usage.space.hex() for usage in index.list_spaces()}
            self._draft.unlink(missing_ok=True)
            for space_dir in self.root.glob("[0-9a-f]" * 32):
                if space_dir.name not in spaces_in_use:
                    with suppress(OSError):  # the directory holds a file that is not dyn's
                        (space_dir / _ABOUT_FILE).unlink(missing_ok=True)
                        space_dir.rmdir()

    def _iter_locked_batches(
        self, block_ids: Sequence[BlockId]
    ) -> Iterator[tuple[DiskIndex, Sequence[BlockId]]]:
        """Yield batches, each under the lock. Running servers can take the lock in between."""
        for start in range(0, len(block_ids), _BLOCKS_PER_BATCH):
            with self._lock_index() as index, index.transaction():
                yield index, block_ids[start : start + _BLOCKS_PER_BATCH]
            time.sleep(2 * LOCK_POLL_INTERVAL_S)

    # Files

    def _evict_down_to(
        self, index: DiskIndex, max_bytes: int, protected: Collection[BlockId]
    ) -> bool:
        """Evict until the blocks take at most `max_bytes`. Return False if that is impossible."""
        if max_bytes < 0:
            return False
        while index.used_bytes > max_bytes:
            victim = index.find_oldest_leaf(protected)
            if victim is None:
                return False
            self._remove_block(index, victim)
        return True

    def _remove_block(self, index: DiskIndex, block_id: BlockId) -> None:
        # Delete the file first, so that a crash here leaves no file without a row.
        self.get_path(block_id).unlink(missing_ok=True)
        index.remove(block_id)

    def _create_space(self, space: bytes, about: Mapping[str, object]) -> None:
        path = self.root / space.hex() / _ABOUT_FILE
        if not path.exists():
            path.parent.mkdir(0o700, exist_ok=True)
            self._write_atomically(path, [json.dumps(about, indent=2, sort_keys=True).encode()])

    def _write_atomically(self, path: Path, parts: Sequence[bytes | memoryview]) -> None:
        write_file(self._draft, parts)
        self._draft.replace(path)

    def _iter_block_files(self) -> Iterator[BlockId]:
        for path in self.root.glob("*/*.kv"):
            match = _BLOCK_PATH.fullmatch(f"{path.parent.name}/{path.name}")
            if match and path.is_file():
                yield bytes.fromhex(match[1]), bytes.fromhex(match[2])

    def _read_headers(self, block_ids: Iterable[BlockId]) -> Iterator[tuple[BlockHeader, float]]:
        """Yield each file's header and modification time, and delete the files that have none."""
        for path in map(self.get_path, block_ids):
            try:
                yield block_file.read_header(path), path.stat().st_mtime
            except (DamagedBlock, OSError):
                path.unlink(missing_ok=True)

    # The lock and the index

    @contextmanager
    def _lock_index(self) -> Iterator[DiskIndex]:
        """Take the directory's lock and yield the index, opening or rebuilding it if necessary."""
        make_private(self.root)
        with lock_directory(self.root, _LOCK_TIMEOUT_S), self._delete_index_if_corrupt():
            # A different inode means that the index was deleted, and perhaps rebuilt by another.
            if self._index is None or self._read_index_inode() != self._index_inode:
                self.close()
                try:
                    with self._delete_index_if_corrupt():
                        self._index = self._open_index()
                except sqlite3.DatabaseError:
                    self._index = self._open_index()
                self._index_inode = self._read_index_inode()
            yield self._index

    def _open_index(self) -> DiskIndex:
        if not self._index_path.exists():
            # SQLite must not apply a deleted index's journal to the new one.
            for suffix in ("-journal", "-wal", "-shm"):
                Path(f"{self._index_path}{suffix}").unlink(missing_ok=True)
        return DiskIndex(self._index_path, self._read_headers(self._iter_block_files()))

    @contextmanager
    def _delete_index_if_corrupt(self) -> Iterator[None]:
        """Delete the index on a corruption error, so that the next use rebuilds it. Re-raise."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "").startswith(_CORRUPT_INDEX_ERRORS):
                self.close()
                self._index_path.unlink(missing_ok=True)
            raise

    def _read_index_inode(self) -> int | None:
        with suppress(FileNotFoundError):
            return self._index_path.stat().st_ino
        return None
