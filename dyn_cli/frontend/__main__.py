"""The entry point of a frontend process, which the launcher starts."""

import asyncio
import signal
import sys

import uvloop

from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.main import Frontend
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.process.tuning import raise_open_file_limit

# The longest that a thread parsing a large request can keep the GIL from the event loop.
_GIL_SWITCH_INTERVAL_S = 0.00025


def main(job: FrontendJob, parent: ParentConnection) -> None:
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
    raise_open_file_limit()
    uvloop.run(_run(Frontend(job, parent)))


async def _run(frontend: Frontend) -> None:
    # A SIGTERM concerns this process alone. The launcher stops the server with `Drain` instead.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, frontend.drain_for_restart)
    await frontend.run()


if __name__ == "__main__":
    run_child(FrontendJob, main)
