"""A folder of blocks that any number of processes share.

Writers take turns under a lock; readers need none. A file gets its name only when it is whole, and
only once the index has it. So a killed writer can leave a row without a file, which is a miss, but
no file that the size limit does not know of.
"""

import errno
import json
import re
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dyn_cli.kvcache.disk import block_file, writing
from dyn_cli.kvcache.disk.access import LOCK_INTERVAL_S, lock_directory, make_private
from dyn_cli.kvcache.disk.block_file import Damaged, Header
from dyn_cli.kvcache.disk.index import Changes, Index, Name, Usage, footprint

ROOT = "dyn-kv-v1"
DISK_ERRORS = (OSError, sqlite3.Error)
FULL = (errno.ENOSPC, errno.EDQUOT)

_ABOUT = "about.json"
_BLOCK_PATH = re.compile(r"([0-9a-f]{32})/([0-9a-f]{32})\.kv")
_LOCK_TIMEOUT_S = 2
_NAMES_PER_TURN = 500
_BROKEN_INDEX = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class DiskStore:
    """For one thread at a time, apart from `path`."""

    def __init__(self, directory: str | Path) -> None:
        self.root = Path(directory, ROOT)
        self._draft = self.root / "draft"
        self._index_path = self.root / "index.sqlite"
        self._index: Index | None = None
        self._index_inode: int | None = None

    def close(self) -> None:
        if self._index:
            self._index.close()
        self._index = None

    def path(self, name: Name) -> Path:
        return self.root / name[0].hex() / f"{name[1].hex()}.kv"

    def probe(self) -> None:
        """Raises unless a file can be written here."""
        with self._locked():
            try:
                writing.write(self._draft, [bytes(footprint(0))])
            finally:
                self._draft.unlink(missing_ok=True)

    def store(
        self,
        header: Header,
        payload: Sequence[memoryview],
        about: Mapping[str, object],
        limit_bytes: int,
        spared: Collection[Name] = (),
    ) -> bool:
        """False if there is no room, short of evicting the block's own prefix or `spared`."""
        name, head = (header.space, header.key), block_file.seal(header, payload)

        def write(index: Index, room: int) -> bool:
            with index.transaction():
                if not self._shrink(index, room, {(header.space, header.parent), *spared}):
                    return False
                index.add(header, time.time())
            try:
                self._introduce(header.space, about)
                writing.write(self._draft, [head, *payload])
                self._draft.replace(self.path(name))
            except OSError:
                index.remove(name)
                self._draft.unlink(missing_ok=True)
                raise
            return True

        with self._locked() as index:
            if name in index:
                return True
            try:
                return write(index, limit_bytes - footprint(header.payload_bytes))
            except OSError as error:
                # On a disk that is smaller than the limit, new blocks still replace old ones.
                room = index.total_bytes - footprint(header.payload_bytes)
                if error.errno in FULL and write(index, room):
                    return True
                raise

    def touch(self, names: Collection[Name]) -> None:
        with self._locked() as index, index.transaction():
            for name in names:
                index.touch(name, time.time())

    def discard_if_damaged(self, name: Name) -> bool:
        """Under the lock, a block that was only being written is seen to be sound."""
        with self._locked() as index:
            if is_damaged := not block_file.is_sound(self.path(name)):
                self._remove(index, name)
        return is_damaged

    def changes(self, space: bytes) -> Changes:
        with self._mending():
            if self._index and self._inode() == self._index_inode:
                return self._index.changes(space)
        with self._locked() as index:
            return index.changes(space)

    def total_bytes(self) -> int:
        with self._locked() as index:
            return index.total_bytes

    def usage(self) -> list[Usage]:
        with self._locked() as index:
            return index.usage()

    def about(self, space: bytes) -> object:
        with suppress(OSError, ValueError):
            return json.loads((self.root / space.hex() / _ABOUT).read_bytes())
        return None

    def reconcile(self) -> list[Name]:
        """Indexes the files that a power cut left out of the index. Returns every name."""
        with self._locked() as index:
            known = set(index.names())
        unknown = [name for name in self._files() if name not in known]
        for index, names in self._in_turns(unknown):
            for header, written in self._scan(name for name in names if name not in index):
                index.add(header, written)
        return [*known, *unknown]

    def clear(self) -> None:
        """Other processes may go on using the folder, so the index stays."""
        for index, names in self._in_turns(self.reconcile()):
            for name in names:
                self._remove(index, name)
        with self._locked() as index:
            in_use = {usage.space.hex() for usage in index.usage()}
            self._draft.unlink(missing_ok=True)
            for space in self.root.glob("[0-9a-f]" * 32):
                if space.name not in in_use:
                    with suppress(OSError):  # somebody has put a file of their own there
                        (space / _ABOUT).unlink(missing_ok=True)
                        space.rmdir()

    def _in_turns(self, names: Sequence[Name]) -> Iterator[tuple[Index, Sequence[Name]]]:
        """So that servers get the lock in between."""
        for start in range(0, len(names), _NAMES_PER_TURN):
            with self._locked() as index, index.transaction():
                yield index, names[start : start + _NAMES_PER_TURN]
            time.sleep(2 * LOCK_INTERVAL_S)

    def _shrink(self, index: Index, size: int, spared: Collection[Name]) -> bool:
        while index.total_bytes > size:
            if size < 0 or (victim := index.oldest_tail(spared)) is None:
                return False
            self._remove(index, victim)
        return True

    def _remove(self, index: Index, name: Name) -> None:
        self.path(name).unlink(missing_ok=True)
        index.remove(name)

    def _introduce(self, space: bytes, about: Mapping[str, object]) -> None:
        if not (path := self.root / space.hex() / _ABOUT).exists():
            path.parent.mkdir(0o700, exist_ok=True)
            writing.write(self._draft, [json.dumps(about, indent=2, sort_keys=True).encode()])
            self._draft.replace(path)

    def _files(self) -> Iterator[Name]:
        for path in self.root.glob("*/*.kv"):
            found = _BLOCK_PATH.fullmatch(f"{path.parent.name}/{path.name}")
            if found and path.is_file():
                yield bytes.fromhex(found[1]), bytes.fromhex(found[2])

    def _scan(self, names: Iterable[Name]) -> Iterator[tuple[Header, float]]:
        for path in map(self.path, names):
            try:
                yield block_file.header_of(path), path.stat().st_mtime
            except (Damaged, OSError):
                path.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[Index]:
        make_private(self.root)
        with lock_directory(self.root, _LOCK_TIMEOUT_S), self._mending():
            if self._index is None or self._inode() != self._index_inode:  # somebody deleted it
                self.close()
                with suppress(sqlite3.DatabaseError), self._mending():
                    self._index = self._open_index()
                self._index = self._index or self._open_index()
                self._index_inode = self._inode()
            yield self._index

    def _open_index(self) -> Index:
        if not self._index_path.exists():
            for suffix in ("-wal", "-shm"):
                Path(f"{self._index_path}{suffix}").unlink(missing_ok=True)
        return Index(self._index_path, self._scan(self._files()))

    @contextmanager
    def _mending(self) -> Iterator[None]:
        """A broken index is deleted, so that the next use rebuilds it."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "").startswith(_BROKEN_INDEX):
                self.close()
                self._index_path.unlink(missing_ok=True)
            raise

    def _inode(self) -> int | None:
        with suppress(FileNotFoundError):
            return self._index_path.stat().st_ino
        return None
