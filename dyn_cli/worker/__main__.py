"""The entry point of `python -m dyn_cli.worker`, which the launcher runs."""

import importlib

from dyn_cli.backends.registry import BUILT_IN
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.process.tuning import collect_garbage_rarely
from dyn_cli.worker.jobs import ProbeJob, WorkerJob
from dyn_cli.worker.main import run_worker
from dyn_cli.worker.subprocesses import probe


def main(job: ProbeJob | WorkerJob, parent: ParentConnection) -> None:
    collect_garbage_rarely()
    if isinstance(job, WorkerJob):
        run_worker(job, parent)
    else:  # The launcher has started this worker early, to import the engine only once.
        probe.main(job, parent)
        if job.preloads and job.backend in BUILT_IN:
            importlib.import_module(f"dyn_cli.backends.{job.backend}.start")
        run_worker(parent.receive(WorkerJob), parent)


if __name__ == "__main__":
    run_child(ProbeJob | WorkerJob, main)
