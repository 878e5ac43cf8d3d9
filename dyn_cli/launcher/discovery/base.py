"""Whoever is told of a tree's models and workers: its own frontends, or etcd."""

from collections.abc import Mapping
from typing import NoReturn, Protocol

from dyn_cli.ipc.control import ModelSpec, WorkerUpdate


class WorkerDirectory(Protocol):
    @property
    def models(self) -> Mapping[str, ModelSpec]: ...

    @property
    def workers(self) -> Mapping[str, WorkerUpdate]: ...

    @property
    def is_informed(self) -> bool:
        """It has heard of every worker."""

    async def start(self) -> None: ...

    async def first_death(self) -> NoReturn:
        """During the launch, when nothing is restarted."""

    async def keep(self) -> NoReturn:
        """Raises once it cannot be kept up."""

    async def stop(self, timeout_s: float) -> None:
        """Returns once no request of its own is open."""

    async def serve_model(self, plan: ModelSpec) -> None: ...

    def drop_model(self, name: str) -> None: ...

    def put_first(self, name: str) -> None: ...

    def announce(self, update: WorkerUpdate) -> None: ...

    async def linked(self, worker_id: str) -> None:
        """Returns once requests can find that worker, or once waiting would not help."""
