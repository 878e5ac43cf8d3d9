"""`--dyn-detach`: the launcher goes on in a session of its own, and the command returns."""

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


def detach(log: Path) -> Callable[[str], None]:
    """Returns in the new process only. What it gives the result is the command's output.

    A fork, so that no key is put into a command line. Call it before any thread has started.
    """
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    news, tell = os.pipe()
    if launcher := os.fork():
        os.close(tell)
        _await_readiness(launcher, news, log)
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    for descriptor in (nothing, output, news):
        os.close(descriptor)

    def report(result: str) -> None:
        with suppress(BrokenPipeError), os.fdopen(tell, "w") as pipe:
            pipe.write(result)

    return report


def _await_readiness(launcher: int, news: int, log: Path) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.kill(launcher, signal.SIGTERM))
    with log.open(errors="replace") as lines:
        has_news = False
        while not has_news:
            has_news = bool(select.select([news], [], [], _POLL_S)[0])
            with suppress(OSError):
                print(lines.read(), end="", file=sys.stderr, flush=True)
    status = 0
    if result := os.read(news, 2**16):
        write_line(sys.stdout, result.decode())
    else:  # it has ended, and the log has said why
        status = 2 if os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1]) == 2 else 1
    os._exit(status)  # all that an orderly exit would clean up is now the launcher's
