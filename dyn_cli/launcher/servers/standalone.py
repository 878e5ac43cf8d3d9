"""The server that `dyn serve` and `dyn run` start."""

from collections.abc import Sequence

from dyn_cli.core.errors import LaunchError
from dyn_cli.core.tasks import wait_first
from dyn_cli.ipc.admin import ServerHealth
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.deployment import Deployment
from dyn_cli.launcher.executors.base import Executor
from dyn_cli.launcher.frontend_group import FrontendGroup
from dyn_cli.launcher.planning.pools import PoolPlan
from dyn_cli.launcher.scaling.traffic import ModelTraffic
from dyn_cli.launcher.supervisor import EXIT_TIMEOUT_S

_DRAIN_AFTER_FAILURE_S = 2  # long enough for the frontends to send open requests an error


class StandaloneServer:
    """A `ManagedServer` with both frontends and workers, on this machine or on Ray."""

    def __init__(
        self,
        context: LaunchContext,
        frontends: FrontendGroup,
        executor: Executor,
        pools: Sequence[PoolPlan],
    ) -> None:
        self.directory = frontends.directory
        traffic = ModelTraffic(self.directory, frontends.addresses)
        self.deployment = Deployment(context, executor, self.directory, traffic=traffic)
        self.frontend_addresses = frontends.addresses
        self._frontends = frontends
        self._pools = pools

    @property
    def health(self) -> ServerHealth:
        return "ready" if self.deployment.is_healthy else "healing"

    async def start(self) -> None:
        # The frontends come first, so that /live and /health respond throughout a long download.
        await self._frontends.start()
        self._frontends.start_accepting()
        await wait_first(self._frontends.raise_on_exit(), self.deployment.start(self._pools))

    async def supervise(self) -> None:
        try:
            await wait_first(
                self._frontends.supervise(),
                self.deployment.raise_when_all_parked(),
                self.deployment.autoscale(),
            )
        except LaunchError:
            await self._frontends.drain(_DRAIN_AFTER_FAILURE_S)
            raise

    async def drain(self) -> None:
        await self.deployment.stop_supervising()
        if self.deployment.has_workers:
            await self._frontends.drain()
            await self.deployment.drain(EXIT_TIMEOUT_S)  # no request is open any more
