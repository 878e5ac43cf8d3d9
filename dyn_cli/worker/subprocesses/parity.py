"""The short process that runs `dyn check`'s trials through the engine's own code."""

from dyn_cli.backends.registry import load_backend
from dyn_cli.ipc.control import ParityResults
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.processing.parity import run_parity_case
from dyn_cli.worker.jobs import ParityJob
from dyn_cli.worker.processors import engines_postprocessor, engines_preprocessor


def main(job: ParityJob, parent: ParentConnection) -> None:
    backend = load_backend(job.backend)
    pre, post = engines_preprocessor(backend, job.card), engines_postprocessor(backend, job.card)
    parent.report(ParityResults([run_parity_case(trial, pre, post) for trial in job.trials]))


if __name__ == "__main__":
    run_child(ParityJob, main)
