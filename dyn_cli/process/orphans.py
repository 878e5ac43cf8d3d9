"""The duty of a container's first process: to wait for the processes whose parents have died."""

import asyncio
import os
from contextlib import suppress
from typing import NoReturn

_POLL_INTERVAL_S = 0.2


async def reap_orphans_forever() -> NoReturn:
    """Collect every child that has exited and that nothing else in this process waits for.

    The owner of a child collects it at once, and needs its exit status. So a child counts as an
    orphan only if it is still there at the next check.
    """
    previous = None
    while True:
        await asyncio.sleep(_POLL_INTERVAL_S)
        with suppress(ChildProcessError):
            if previous and previous == _peek_exited_child():
                os.waitpid(previous, os.WNOHANG)  # noqa: ASYNC222 (it does not wait)
            previous = _peek_exited_child()


def _peek_exited_child() -> int | None:
    exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return exited.si_pid if exited else None
