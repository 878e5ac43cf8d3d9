"""`--dyn-detach`: the launcher continues in the background, and the command returns when ready."""

import os
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from dyn_cli.launcher.console.plain import write_line

_POLL_S = 0.05


def detach(log_path: Path) -> Callable[[str], None]:
    """Fork into a new session that writes to `log_path`, and return only in the new process.

    The original process shows the log until the returned function is called. It then prints that
    function's argument and exits. Forking keeps API keys off any command line, but it means that
    this must be called before any thread has started.
    """
    log_fd = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    ready_read_fd, ready_write_fd = os.pipe()
    launcher_pid = os.fork()
    if launcher_pid:
        os.close(ready_write_fd)
        _wait_until_ready(launcher_pid, ready_read_fd, log_path)
    os.setsid()
    null_fd = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((null_fd, 0), (log_fd, 1), (log_fd, 2)):
        os.dup2(source, target)
    for descriptor in (null_fd, log_fd, ready_read_fd):
        os.close(descriptor)

    def report_ready(result: str) -> None:
        with suppress(BrokenPipeError), os.fdopen(ready_write_fd, "w") as pipe:
            pipe.write(result)

    return report_ready


def _wait_until_ready(launcher_pid: int, ready_fd: int, log_path: Path) -> NoReturn:
    """Copy the log to stderr until the launcher is ready or has exited, and then exit."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.kill(launcher_pid, signal.SIGTERM))
    with log_path.open(errors="replace") as log:
        is_done = False
        while not is_done:
            is_done = bool(select.select([ready_fd], [], [], _POLL_S)[0])
            with suppress(OSError):
                print(log.read(), end="", file=sys.stderr, flush=True)
    result, status = os.read(ready_fd, 2**16), 0
    if result:
        write_line(sys.stdout, result.decode())
    else:  # the launcher has exited, and its log has shown why
        status = 2 if os.waitstatus_to_exitcode(os.waitpid(launcher_pid, 0)[1]) == 2 else 1
    os._exit(status)  # a normal exit would clean up files that now belong to the launcher
