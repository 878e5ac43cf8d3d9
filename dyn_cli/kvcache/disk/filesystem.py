"""File system helpers: private directories, a lock between processes, and uncached writes."""

import errno
import fcntl
import mmap
import os
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

LOCK_POLL_INTERVAL_S = 0.001
WRITE_CHUNK_BYTES = 2**21
_MIN_DIRECT_WRITE_BYTES = 2**16  # below this, waiting for the disk costs more than caching does

_staging = threading.local()


def make_private(directory: Path) -> None:
    """Create a directory if needed, and make sure that only this user can access it.

    KV blocks reveal the prompts, and whoever can write them controls the model's responses.
    """
    directory.mkdir(0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(0, f"{directory} is a symbolic link or belongs to another user")
    if status.st_mode & 0o077:
        directory.chmod(0o700)


@contextmanager
def lock_directory(directory: Path, timeout_s: float) -> Iterator[None]:
    """Hold an exclusive `flock` on a directory, or raise `TimeoutError`.

    The kernel releases the lock when its holder dies, so a crash leaves no stale lock.
    """
    descriptor, deadline = os.open(directory, os.O_RDONLY), time.monotonic() + timeout_s
    try:
        while not _try_to_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another process holds the directory's lock")
            time.sleep(LOCK_POLL_INTERVAL_S)
        yield
    finally:
        os.close(descriptor)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_file(path: Path, parts: Sequence[bytes | memoryview]) -> None:
    """Write the parts to a private file, bypassing the page cache if the file system allows that.

    The host tier already holds a block's bytes. A second copy in the page cache would push the
    weights out of memory, and filling new pages costs more CPU time than all the rest of a save.
    """
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    try:
        for chunk in _iter_aligned_chunks(parts):
            aligned_bytes = len(chunk) - len(chunk) % mmap.PAGESIZE
            rest = chunk[_write_direct(descriptor, chunk[:aligned_bytes]) :]
            while rest:
                rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)


def _write_direct(descriptor: int, pages: memoryview) -> int:
    """Write whole pages with `O_DIRECT`. Return the number of bytes written, which may be 0."""
    if len(pages) < _MIN_DIRECT_WRITE_BYTES:
        return 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return os.write(descriptor, pages)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which means that the file system has no O_DIRECT
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def _iter_aligned_chunks(parts: Sequence[bytes | memoryview]) -> Iterator[memoryview]:
    """Yield the parts' bytes in a page-aligned buffer, as `O_DIRECT` requires.

    Each thread reuses one buffer, so a chunk is valid only until the next is requested.
    """
    if not hasattr(_staging, "buffer"):
        _staging.buffer = memoryview(mmap.mmap(-1, WRITE_CHUNK_BYTES, mmap.MAP_PRIVATE))
    buffer, filled = _staging.buffer, 0
    for part in parts:
        rest = memoryview(part)
        while piece := rest[: WRITE_CHUNK_BYTES - filled]:
            buffer[filled : filled + len(piece)] = piece
            rest, filled = rest[len(piece) :], (filled + len(piece)) % WRITE_CHUNK_BYTES
            if not filled:
                yield buffer
    yield buffer[:filled]
