"""The log file of a detached server, which is rotated by size and at each start."""

import os
import time
from contextlib import suppress
from pathlib import Path

_OLD_LOGS_KEPT = 3
_CHECK_INTERVAL_S = 0.5
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND


def open_new_log(path: Path) -> int:
    """Rename NAME.log to NAME.log.1 and so on, and return the descriptor of a new NAME.log."""
    names = [path, *(Path(f"{path}.{number}") for number in range(1, _OLD_LOGS_KEPT + 1))]
    for number in reversed(range(_OLD_LOGS_KEPT)):
        with suppress(FileNotFoundError):
            names[number].replace(names[number + 1])
    return os.open(path, _FLAGS, 0o600)


def open_first_log(path: Path) -> int:
    """Do as `open_new_log` does, but replace a log whose server never became ready.

    Otherwise a few starts with a mistyped flag would push out the logs of the last real run.
    """
    marker = _get_marker(path)
    if marker.exists():
        path.unlink(missing_ok=True)
        return os.open(path, _FLAGS, 0o600)
    marker.touch()
    return open_new_log(path)


def redirect_output(log_fd: int) -> None:
    """Make `log_fd` the process's standard output and error, and close the original."""
    for target in (1, 2):
        os.dup2(log_fd, target)
    os.close(log_fd)


def mark_as_ready(path: Path) -> None:
    _get_marker(path).unlink(missing_ok=True)


def _get_marker(path: Path) -> Path:
    return path.with_suffix(".starting")


def rotate_forever(path: Path, max_bytes: int) -> None:
    """Start a new log whenever this process's has outgrown `max_bytes`. Run this on a thread."""
    while True:
        time.sleep(_CHECK_INTERVAL_S)
        with suppress(OSError):  # A full disk is no reason to stop serving.
            if os.fstat(2).st_size > max_bytes:
                redirect_output(open_new_log(path))
