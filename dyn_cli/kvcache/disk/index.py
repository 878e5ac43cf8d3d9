"""The SQLite index of a disk tier's directory. It can always be rebuilt from the block files.

The index has three tables, which triggers keep consistent with each other:

- `blocks` has a row for each block, with its size, last use and number of children. Only a *leaf*,
  a block without children, may be evicted. The column `label` is the block's router hash.
- `total` is the size of all blocks, to compare with the limit.
- `changes` is a log of the last 10,000 additions and removals. Each process polls it to learn what
  the others have written or evicted. One that has fallen further behind rereads `blocks`.
"""

import sqlite3
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from dyn_cli.kvcache.disk.block_file import HEADER_BYTES, BlockHeader

_FILE_SYSTEM_BLOCK_BYTES = 4096
_INDEX_ROW_BYTES = 256
_KEPT_CHANGES = 10_000

# The script leaves its transaction open, so that a new index is created and filled atomically.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE blocks (
    space BLOB, key BLOB, parent BLOB, label BLOB, bytes INTEGER, used REAL, children INTEGER,
    PRIMARY KEY (space, key)
) WITHOUT ROWID;
CREATE INDEX by_parent ON blocks (space, parent);
CREATE INDEX tails ON blocks (used) WHERE children = 0;
CREATE TABLE total AS SELECT 0 AS bytes;
CREATE TABLE changes (number INTEGER PRIMARY KEY, space BLOB, key BLOB, label BLOB);

CREATE TRIGGER added AFTER INSERT ON blocks BEGIN
    UPDATE blocks SET children = children + 1 WHERE space = new.space AND key = new.parent;
    UPDATE total SET bytes = bytes + new.bytes;
    INSERT INTO changes VALUES (NULL, new.space, new.key, new.label);
END;
CREATE TRIGGER removed AFTER DELETE ON blocks BEGIN
    UPDATE blocks SET children = children - 1 WHERE space = old.space AND key = old.parent;
    UPDATE total SET bytes = bytes - old.bytes;
    INSERT INTO changes VALUES (NULL, old.space, old.key, NULL);
END;
CREATE TRIGGER trimmed AFTER INSERT ON changes BEGIN
    DELETE FROM changes WHERE number <= new.number - {_KEPT_CHANGES};
END;
PRAGMA user_version = 1;
"""

BlockId = tuple[bytes, bytes]
"""A block's space and key."""


class IndexChanges(NamedTuple):
    """The blocks of one space that were added or removed."""

    router_hashes: dict[bytes, bytes | None]
    """Each added block's router hash, or None for a removed block, by key."""
    is_snapshot: bool
    """If true, this lists every block of the space, so any other block has been removed."""


class SpaceUsage(NamedTuple):
    """The size of one space. The field names are keys in the output of `dyn cache --json`."""

    space: bytes
    blocks: int
    bytes: int
    last_used: float


def compute_footprint(payload_bytes: int) -> int:
    """Return the bytes that a block counts for against the size limit: its file and its row."""
    file_system_blocks = -(-(HEADER_BYTES + payload_bytes) // _FILE_SYSTEM_BLOCK_BYTES)
    return file_system_blocks * _FILE_SYSTEM_BLOCK_BYTES + _INDEX_ROW_BYTES


class DiskIndex:
    """A connection to the index, for one thread at a time.

    Hold the directory's lock to open or change the index. Reading needs no lock.
    """

    def __init__(self, path: Path, existing_blocks: Iterable[tuple[BlockHeader, float]]) -> None:
        """Open the index. Only if it is new, fill it with `existing_blocks` and their last uses."""
        # `touch` may open and close the file, which drops this process's POSIX locks on it.
        if not path.exists():
            path.touch(0o600)
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._last_seen_change: int | None = None
        try:
            self._leave_wal_mode()
            # An index that a power cut damages is rebuilt, so no write needs to wait for the disk.
            self._db.execute("PRAGMA synchronous = OFF")
            if not self._query_int("PRAGMA user_version"):
                self._db.executescript(_SCHEMA)
                for header, last_used in existing_blocks:
                    self.add(header, last_used)
                self._db.commit()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN")
        with self._db:
            yield

    @property
    def used_bytes(self) -> int:
        """The footprint of all blocks in all spaces."""
        return self._query_int("SELECT bytes FROM total")

    def __contains__(self, block_id: BlockId) -> bool:
        query = "SELECT count(*) FROM blocks WHERE space = ? AND key = ?"
        return bool(self._query_int(query, *block_id))

    def add(self, header: BlockHeader, last_used: float) -> None:
        # Count the children, since they can be indexed before their parent, as in a rebuild.
        self._db.execute(
            "INSERT INTO blocks "
            "SELECT :space, :key, :parent, :router_hash, :bytes, :used, count(*) "
            "FROM blocks INDEXED BY by_parent WHERE space = :space AND parent = :key",
            {
                **header._asdict(),
                "bytes": compute_footprint(header.payload_bytes),
                "used": last_used,
            },
        )

    def remove(self, block_id: BlockId) -> None:
        self._db.execute("DELETE FROM blocks WHERE space = ? AND key = ?", block_id)

    def touch(self, block_id: BlockId, last_used: float) -> None:
        query = "UPDATE blocks SET used = ? WHERE space = ? AND key = ?"
        self._db.execute(query, (last_used, *block_id))

    def find_oldest_leaf(self, protected: Container[BlockId]) -> BlockId | None:
        """Return the least recently used block that has no children and is not protected."""
        query = "SELECT space, key FROM blocks WHERE children = 0 ORDER BY used"
        with closing(self._db.execute(query)) as leaves:
            return next((block_id for block_id in leaves if block_id not in protected), None)

    def list_blocks(self) -> list[BlockId]:
        return self._db.execute("SELECT space, key FROM blocks").fetchall()

    def list_spaces(self) -> list[SpaceUsage]:
        query = "SELECT space, count(*), sum(bytes), max(used) FROM blocks GROUP BY space"
        return [SpaceUsage(*row) for row in self._db.execute(query)]

    def poll_changes(self, space: bytes) -> IndexChanges:
        """Return what any process has changed since the last call. The first gives a snapshot."""
        with self.transaction():
            seen = self._last_seen_change
            latest = self._query_int("SELECT max(number) FROM changes") or 0
            is_snapshot = seen is None or not 0 <= latest - seen <= _KEPT_CHANGES
            if is_snapshot:
                rows = self._db.execute("SELECT key, label FROM blocks WHERE space = ?", (space,))
            else:
                query = "SELECT key, label FROM changes WHERE number > ? AND space = ?"
                rows = self._db.execute(f"{query} ORDER BY number", (seen, space))
            router_hashes, self._last_seen_change = dict(rows), latest
        return IndexChanges(router_hashes, is_snapshot)

    def _leave_wal_mode(self) -> None:
        """Use a rollback journal, because WAL mode maps a file into the engine's process.

        If that file is truncated or its disk fails, the process dies of SIGBUS. The mode stays as
        it is while an earlier release of dyn, which uses it, has the index open.
        """
        try:
            self._db.execute("PRAGMA journal_mode = PERSIST")
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise
        self._db.execute("PRAGMA journal_size_limit = 1048576")

    def _query_int(self, query: str, *parameters: object) -> int:
        value: int = self._db.execute(query, parameters).fetchone()[0]
        return value
