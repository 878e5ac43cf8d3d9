"""The contract between the launcher and the server that it runs."""

from typing import Protocol

from dyn_cli.ipc.admin import ServerHealth
from dyn_cli.launcher.deployment import Deployment
from dyn_cli.launcher.discovery.base import WorkerDirectory


class ManagedServer(Protocol):
    """The processes of one launch. The launcher calls `start`, `supervise` and `drain` in turn."""

    @property
    def directory(self) -> WorkerDirectory:
        """The models and workers that this server knows of."""

    @property
    def deployment(self) -> Deployment | None:
        """The workers that this server runs itself. A `dyn frontend` has none."""

    @property
    def frontend_addresses(self) -> list[str]:
        """The paths of the sockets at which the frontends report their status."""

    @property
    def health(self) -> ServerHealth:
        """The state of a server that has started."""

    async def start(self) -> None:
        """Start all processes and wait until they serve. Nothing is restarted meanwhile."""

    async def supervise(self) -> None:
        """Keep the server running, and raise once it can no longer serve anything."""

    async def drain(self) -> None:
        """Let open requests finish, and stop the processes. `start` may not have completed."""
