"""Who may use a folder, and when."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LOCK_INTERVAL_S = 0.001


def make_private(folder: Path) -> None:
    """Blocks give prompts away, and whoever can write them decides the answers."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(0, f"{folder.name} in it is a link, or another user's")
    if found.st_mode & 0o077:
        folder.chmod(0o700)


@contextmanager
def lock_directory(folder: Path, timeout_s: float) -> Iterator[None]:
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + timeout_s
    try:
        while not _try_to_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock")
            time.sleep(LOCK_INTERVAL_S)
        yield
    finally:
        os.close(descriptor)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
