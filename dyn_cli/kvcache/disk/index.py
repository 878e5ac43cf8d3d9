"""What a folder holds, in SQLite. All of it can be rebuilt from the files."""

import sqlite3
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from dyn_cli.kvcache.disk.block_file import HEADER_BYTES, Header

_FILE_SYSTEM_BLOCK = 4096
_ROW_BYTES = 256
_KEPT_CHANGES = 10_000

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

Name = tuple[bytes, bytes]
"""A space, and a key in it."""


class Changes(NamedTuple):
    labels: dict[bytes, bytes | None]
    """By key. None is a removal."""
    is_complete: bool
    """Then these are all the blocks that there are."""


class Usage(NamedTuple):
    space: bytes
    blocks: int
    bytes: int
    last_used: float


def footprint(payload_bytes: int) -> int:
    """What a block counts for against the size limit."""
    pages = -(-(HEADER_BYTES + payload_bytes) // _FILE_SYSTEM_BLOCK)
    return pages * _FILE_SYSTEM_BLOCK + _ROW_BYTES


class Index:
    """For one thread at a time. To open or change it, hold the folder's lock."""

    def __init__(self, path: Path, found: Iterable[tuple[Header, float]]) -> None:
        """`found` is read only if the index is new: each block on disk, with its last use."""
        if not path.exists():  # closing the file would drop this process's other locks on it
            path.touch(0o600)
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._seen: int | None = None
        try:
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.execute("PRAGMA wal_autocheckpoint = 256")
            self._db.execute("PRAGMA journal_size_limit = 1048576")
            if not self._value("PRAGMA user_version"):
                self._db.executescript(_SCHEMA)
                for header, used in found:
                    self.add(header, used)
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
    def total_bytes(self) -> int:
        return self._value("SELECT bytes FROM total")

    def __contains__(self, name: Name) -> bool:
        return bool(self._value("SELECT count(*) FROM blocks WHERE space = ? AND key = ?", *name))

    def add(self, header: Header, used: float) -> None:
        self._db.execute(
            "INSERT INTO blocks SELECT :space, :key, :parent, :label, :bytes, :used, count(*) "
            "FROM blocks INDEXED BY by_parent WHERE space = :space AND parent = :key",
            header._asdict() | {"bytes": footprint(header.payload_bytes), "used": used},
        )

    def remove(self, name: Name) -> None:
        self._db.execute("DELETE FROM blocks WHERE space = ? AND key = ?", name)

    def touch(self, name: Name, used: float) -> None:
        self._db.execute("UPDATE blocks SET used = ? WHERE space = ? AND key = ?", (used, *name))

    def oldest_tail(self, spared: Container[Name]) -> Name | None:
        """The least recently used block that no other continues."""
        query = "SELECT space, key FROM blocks WHERE children = 0 ORDER BY used"
        with closing(self._db.execute(query)) as tails:
            return next((name for name in tails if name not in spared), None)

    def names(self) -> list[Name]:
        return self._db.execute("SELECT space, key FROM blocks").fetchall()

    def usage(self) -> list[Usage]:
        query = "SELECT space, count(*), sum(bytes), max(used) FROM blocks GROUP BY space"
        return [Usage(*row) for row in self._db.execute(query)]

    def changes(self, space: bytes) -> Changes:
        """Since the last call, by any process."""
        with self.transaction():
            seen, latest = self._seen, self._value("SELECT max(number) FROM changes") or 0
            if is_complete := seen is None or latest - seen > _KEPT_CHANGES:
                rows = self._db.execute("SELECT key, label FROM blocks WHERE space = ?", (space,))
            else:
                query = "SELECT key, label FROM changes WHERE number > ? AND space = ?"
                rows = self._db.execute(f"{query} ORDER BY number", (seen, space))
            labels, self._seen = dict(rows), latest
        return Changes(labels, is_complete)

    def _value(self, query: str, *values: object) -> int:
        value: int = self._db.execute(query, values).fetchone()[0]
        return value
