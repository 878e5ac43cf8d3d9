"""The launcher's view of its own frontends' requests, and its means of holding them back."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from dyn_cli.core.scaling import ModelDemand
from dyn_cli.ipc.control import PauseModel
from dyn_cli.ipc.snapshots import gather_snapshots
from dyn_cli.launcher.discovery.local import LocalDirectory

_POLL_INTERVAL_S = 0.1


class DemandKey(NamedTuple):
    """The workers that share one load: a model's prefill workers, or all its others."""

    model: str
    is_prefill: bool


class ModelTraffic:
    """The load on each model, over all frontends. A `dyn worker` has no frontend, and so none."""

    def __init__(self, directory: LocalDirectory, frontend_addresses: Sequence[str]) -> None:
        self.changed = directory.worker_wanted
        """Set when the autoscaler should decide again at once."""
        self.notify = directory.notify
        self._addresses = frontend_addresses

    async def fetch_demands(self) -> dict[DemandKey, ModelDemand]:
        """Return the demand by model and role. It is empty while no frontend replies."""
        demands: dict[DemandKey, ModelDemand] = {}
        for snapshot in await gather_snapshots(self._addresses):
            for model in snapshot.status.models:
                for is_prefill, demand in ((False, model.demand), (True, model.prefill_demand)):
                    key = DemandKey(model.names[0], is_prefill)
                    demands[key] = demands[key] + demand if key in demands else demand
        return demands

    @asynccontextmanager
    async def pause(self, names: Collection[str], timeout_s: float) -> AsyncIterator[None]:
        """Hold these models' new requests during the block, which begins once the others end."""
        for name in names:
            self.notify(PauseModel(name, True))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wait_until_idle(names), timeout_s)
            yield
        finally:
            for name in names:
                self.notify(PauseModel(name, False))

    async def _wait_until_idle(self, names: Collection[str]) -> None:
        while names:
            await asyncio.sleep(_POLL_INTERVAL_S)
            demands = await self.fetch_demands()
            busy = {key.model for key, demand in demands.items() if demand.open_requests}
            names = busy.intersection(names)
