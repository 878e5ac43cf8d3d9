"""`--dyn-detach`: the launcher continues in the background, and the command returns when ready."""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from dyn_cli.launcher.admin.log_file import (
    mark_as_ready,
    open_first_log,
    redirect_output,
    rotate_forever,
)
from dyn_cli.launcher.console.plain import write_line

_POLL_S = 0.05


def detach(log_path: Path, max_log_bytes: int) -> Callable[[str], None]:
    """Fork into a new session that writes to `log_path`, and return only in the new process.

    The original process shows the log until the returned function is called. It then prints that
    function's argument and exits. Forking keeps API keys off any command line, but it means that
    this must be called before any thread has started.
    """
    log_fd = open_first_log(log_path)
    ready_read_fd, ready_write_fd = os.pipe()
    launcher_pid = os.fork()
    if launcher_pid:
        os.close(ready_write_fd)
        _wait_until_ready(launcher_pid, ready_read_fd, log_path)
    os.setsid()
    null_fd = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null_fd, 0)
    redirect_output(log_fd)
    for descriptor in (null_fd, ready_read_fd):
        os.close(descriptor)

    def report_ready(result: str) -> None:
        mark_as_ready(log_path)
        with suppress(BrokenPipeError), os.fdopen(ready_write_fd, "w") as pipe:
            pipe.write(result)
        # Not sooner, because the original process was reading this very file.
        limits = log_path, max_log_bytes
        threading.Thread(target=rotate_forever, args=limits, name="log", daemon=True).start()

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
