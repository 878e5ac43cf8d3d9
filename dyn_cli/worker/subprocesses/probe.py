"""A short-lived process that runs an engine's own argument parser.

It exists so that the launcher never has to import an engine. At a launch on one machine, the
workers run `main` themselves.
"""

from dyn_cli.backends.common.arguments import format_flags_help
from dyn_cli.backends.registry import load_backend
from dyn_cli.core.backend import Probe
from dyn_cli.ipc.control import EngineFlagsHelp, ProbeResult
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.worker.jobs import ProbeJob
from dyn_cli.worker.plugins import validate_as


def main(job: ProbeJob, parent: ParentConnection) -> None:
    backend = load_backend(job.backend)
    if job.only_help:
        help_text = format_flags_help(backend.parser(), backend) if backend.parser else ""
        parent.report(EngineFlagsHelp(help_text))
    else:
        probe = backend.probe(job.engine_args, job.visible_gpus)
        parent.report(ProbeResult(validate_as(probe, Probe)))


if __name__ == "__main__":
    run_child(ProbeJob, main)
