"""Writes a private file, past the page cache where the file system allows that.

The host tier holds the same bytes already. A second copy would push the weights out of memory, and
filling new pages costs more CPU time than all the rest of a save.
"""

import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

CHUNK_BYTES = 2**21
_LEAST_DIRECT_BYTES = 2**16  # below this, the wait for the disk costs more than the pages

_staging = threading.local()


def write(path: Path, parts: Sequence[bytes | memoryview]) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    try:
        for chunk in _aligned_chunks(parts):
            whole_pages = len(chunk) - len(chunk) % mmap.PAGESIZE
            rest = chunk[_write_direct(descriptor, chunk[:whole_pages]) :]
            while rest:
                rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)


def _write_direct(descriptor: int, pages: memoryview) -> int:
    """The number of bytes that went this way."""
    if len(pages) < _LEAST_DIRECT_BYTES:
        return 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return os.write(descriptor, pages)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)


def _aligned_chunks(parts: Sequence[bytes | memoryview]) -> Iterator[memoryview]:
    """Each starts on a page, and is valid until the next."""
    if not hasattr(_staging, "buffer"):
        _staging.buffer = memoryview(mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE))
    buffer, filled = _staging.buffer, 0
    for data in parts:
        part = memoryview(data)
        while piece := part[: CHUNK_BYTES - filled]:
            buffer[filled : filled + len(piece)] = piece
            part, filled = part[len(piece) :], (filled + len(piece)) % CHUNK_BYTES
            if not filled:
                yield buffer
    yield buffer[:filled]
