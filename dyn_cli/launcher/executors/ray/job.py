"""The job that the launcher sends to a Ray driver, and the events that the actor sends back."""

from msgspec import Struct

from dyn_cli.ipc.control import (
    LogMessage,
    ProbeResult,
    ProcessFailed,
    StartupPhase,
    WorkerListening,
)
from dyn_cli.launcher.models.weight_files import DownloadJob
from dyn_cli.worker.jobs import ProbeJob, WorkerJob


class RayJob(Struct, frozen=True, kw_only=True):
    """A worker or a probe to run on one node of the cluster."""

    address: str
    version: str
    """The launcher's version of dyn, which the node must have too."""
    placement_timeout_s: float
    gpus: int
    """The number of GPUs on each of a worker's nodes."""
    num_nodes: int
    python: str | None
    work: ProbeJob | WorkerJob
    downloads: dict[str, DownloadJob]
    """The models that the node must download, by their directory on the launcher's host.

    Any other directory in `work` must exist on every node.
    """


class ActorFinished(Struct, frozen=True, tag="Ended"):
    """The actor's last event when its work has ended without an error."""


ActorEvent = (
    LogMessage | StartupPhase | WorkerListening | ProbeResult | ProcessFailed | ActorFinished
)
