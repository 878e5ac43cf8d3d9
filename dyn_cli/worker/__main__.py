"""The entry point of `python -m dyn_cli.worker`, which the launcher runs."""

from dyn_cli.ipc.parent import run_child
from dyn_cli.worker.jobs import WorkerJob
from dyn_cli.worker.main import run_worker

if __name__ == "__main__":
    run_child(WorkerJob, run_worker)
