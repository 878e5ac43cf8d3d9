"""A folder of blocks that any number of processes share.

Writers take turns under a lock; readers need none. A file gets its name only when it is whole, and
only once the index has it. So a killed writer can leave a row without a file, which is a miss, but
no file that the size limit does not know of.
"""

import fcntl
import json
import os
import re
import sqlite3
import stat
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dyn_cli.kvcache.disk import block_file
from dyn_cli.kvcache.disk.block_file import NO_HASH, Damaged, Header
from dyn_cli.kvcache.disk.index import Changes, Index, Name, Usage, footprint

ROOT = "dyn-kv-v1"
DISK_ERRORS = (OSError, sqlite3.Error)

_ABOUT = "about.json"
_BLOCK_PATH = re.compile(r"([0-9a-f]{32})/([0-9a-f]{32})\.kv")
_BROKEN_INDEX = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class Folder:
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
                block_file.write(self._draft, [bytes(footprint(0))])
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
        room = limit_bytes - footprint(header.payload_bytes)
        with self._locked() as index:
            if name in index:
                return True
            with index.transaction():
                if not self._shrink(index, room, {(header.space, header.parent), *spared}):
                    return False
                index.add(header, time.time())
            try:
                if header.parent == NO_HASH or not self.path(name).parent.exists():
                    self._introduce(header.space, about)
                block_file.write(self._draft, [head, *payload])
                self._draft.replace(self.path(name))
            except OSError:
                index.remove(name)
                self._draft.unlink(missing_ok=True)
                raise
        return True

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

    def usage(self) -> list[Usage]:
        with self._locked() as index:
            return index.usage()

    def about(self, space: bytes) -> object:
        with suppress(OSError, ValueError):
            return json.loads((self.root / space.hex() / _ABOUT).read_bytes())
        return None

    def reconcile(self) -> list[Name]:
        """Indexes the files that a power cut left out of the index. Returns every name."""
        with self._locked() as index, index.transaction():
            for header, written in self._scan():
                if (header.space, header.key) not in index:
                    index.add(header, written)
            return index.names()

    def clear(self) -> None:
        """Other processes may go on using the folder, so the index stays."""
        with self._locked() as index, index.transaction():
            names = {*index.names(), *self._files()}
            for name in names:
                self._remove(index, name)
            self._draft.unlink(missing_ok=True)
            for space in self.root.glob("[0-9a-f]" * 32):
                with suppress(OSError):  # somebody has put a file of their own there
                    (space / _ABOUT).unlink(missing_ok=True)
                    space.rmdir()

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
            block_file.write(self._draft, [json.dumps(about, indent=2, sort_keys=True).encode()])
            self._draft.replace(path)

    def _files(self) -> Iterator[Name]:
        for path in self.root.glob("*/*.kv"):
            if found := _BLOCK_PATH.fullmatch(f"{path.parent.name}/{path.name}"):
                yield bytes.fromhex(found[1]), bytes.fromhex(found[2])

    def _scan(self) -> Iterator[tuple[Header, float]]:
        for path in map(self.path, self._files()):
            try:
                yield block_file.header_of(path), path.stat().st_mtime
            except Damaged:
                path.unlink()

    @contextmanager
    def _locked(self) -> Iterator[Index]:
        make_private(self.root)
        with exclusive(self.root), self._mending():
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
        return Index(self._index_path, self._scan())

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


def make_private(folder: Path) -> None:
    """Blocks give prompts away, and whoever can write them decides the answers."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(0, f"{folder.name} in it is a link, or another user's")
    if found.st_mode & 0o077:
        folder.chmod(0o700)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
