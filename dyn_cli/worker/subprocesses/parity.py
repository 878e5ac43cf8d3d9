"""A short-lived process that runs the cases of `dyn check` through the engine's own processors."""

from dyn_cli.backends.registry import load_backend
from dyn_cli.ipc.control import ParityResults
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.processing.parity import run_parity_case
from dyn_cli.worker.jobs import ParityJob
from dyn_cli.worker.processors import load_engine_postprocessor, load_engine_preprocessor


def main(job: ParityJob, parent: ParentConnection) -> None:
    backend = load_backend(job.backend)
    preprocessor = load_engine_preprocessor(backend, job.card)
    postprocessor = load_engine_postprocessor(backend, job.card)
    outcomes = [run_parity_case(case, preprocessor, postprocessor) for case in job.cases]
    parent.report(ParityResults(outcomes))


if __name__ == "__main__":
    run_child(ParityJob, main)
