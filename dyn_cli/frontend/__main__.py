"""The frontend process."""

import sys

import uvloop

from dyn_cli.frontend.job import FrontendJob
from dyn_cli.frontend.main import Frontend
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.process.tuning import raise_open_file_limit

_GIL_TURN_S = 0.001  # how long a thread that reads a large request can hold the streams up


def main(job: FrontendJob, parent: ParentConnection) -> None:
    sys.setswitchinterval(_GIL_TURN_S)
    raise_open_file_limit()
    uvloop.run(Frontend(job, parent).run())


if __name__ == "__main__":
    run_child(FrontendJob, main)
