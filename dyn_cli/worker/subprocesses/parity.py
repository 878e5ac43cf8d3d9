"""The short process that runs `dyn check`'s trials through the engine's own code."""

from dyn_cli.backends.registry import load_backend
from dyn_cli.ipc.control import Tried
from dyn_cli.ipc.parent import Parent, run_child
from dyn_cli.processing.parity import run_trial
from dyn_cli.worker.jobs import TrialJob
from dyn_cli.worker.processors import engines_postprocessor, engines_preprocessor


def main(job: TrialJob, parent: Parent) -> None:
    backend = load_backend(job.backend)
    pre, post = engines_preprocessor(backend, job.card), engines_postprocessor(backend, job.card)
    parent.report(Tried([run_trial(trial, pre, post) for trial in job.trials]))


if __name__ == "__main__":
    run_child(TrialJob, main)
