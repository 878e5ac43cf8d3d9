"""The contract through which a launcher tells frontends about its models and workers."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from dyn_cli.ipc.control import ModelSpec, WorkerUpdate


class WorkerDirectory(Protocol):
    """The place where a launcher announces its workers: its own frontends, or etcd."""

    @property
    def models(self) -> Mapping[str, ModelSpec]:
        """The registered models, by name."""

    @property
    def workers(self) -> Mapping[str, WorkerUpdate]:
        """The latest announcement of each worker, by id."""

    async def register_model(self, model: ModelSpec) -> None:
        """Add a model, or replace the one of the same name. Raise if it cannot be served."""

    def retain_models(self, names: Sequence[str]) -> None:
        """Remove every model that is not in `names`, which lists the default model first."""

    def announce(self, update: WorkerUpdate) -> None:
        """Publish a worker's new state. The worker's model must be registered."""

    async def wait_until_routable(self, worker_id: str) -> None:
        """Wait until requests can reach a listening worker, or until waiting would not help."""
