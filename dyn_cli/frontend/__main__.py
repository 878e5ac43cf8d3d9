"""The frontend process."""

import prometheus_client
import uvloop

from dyn_cli.frontend.frontend import Frontend
from dyn_cli.frontend.job import FrontendJob
from dyn_cli.link.parent import Parent, run_child


def main(job: FrontendJob, parent: Parent) -> None:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    uvloop.run(Frontend(job, parent).run())


if __name__ == "__main__":
    run_child(FrontendJob, main)
