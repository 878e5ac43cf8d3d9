"""Changes a model's LoRA adapters and weights on all of its workers, or else on none."""

import asyncio
import re
import shutil
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.core.tasks import run_in_thread
from dyn_cli.ipc.admin import AdapterRequest, WeightsRequest
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.executors.base import Executor
from dyn_cli.launcher.models.checkpoints import check_adapter, check_weights
from dyn_cli.launcher.planning.pools import DesiredReplicas, PreparedPool
from dyn_cli.launcher.reconciler import Reconciler
from dyn_cli.launcher.worker_replica import WorkerReplica

_ADAPTER_NAME = re.compile(r"[\w./+-]{1,200}", re.ASCII)
_KEPT_COPIES = 8  # A replaced adapter may still have requests, and engines read its files again.


class ModelUpdater:
    """Carries out one request to change a model. The pools' `PoolState` has the wanted revision."""

    def __init__(
        self,
        context: LaunchContext,
        executor: Executor,
        reconciler: Reconciler,
        desired: DesiredReplicas,
    ) -> None:
        self._console = context.console
        self._copies_dir = context.run_dir.path / "adapters"
        self._executor = executor
        self._reconciler = reconciler
        self._desired = desired

    async def change_adapter(self, request: AdapterRequest) -> None:
        name = request.name
        owners = [pool for pool in self._desired if name in _list_adapters(pool)]
        pools = self._find_pools(request.model or next((p.card.name for p in owners), None))
        _check_feature(pools, "runtime_lora", "load LoRA adapters while it serves")
        adapter = None
        if request.path is not None:
            self._check_adapter_name(name, [pool for pool in owners if pool not in pools])
            copies_dir = self._copies_dir if self._executor.is_local else None
            model_dir = pools[0].card.model_dir
            adapter = await run_in_thread(check_adapter, request.path, model_dir, copies_dir)
        elif not owners:
            loaded = ", ".join(each for pool in pools for each in _list_adapters(pool)) or "none"
            raise ConfigError(f"No LoRA adapter is named {name}. The loaded ones are: {loaded}.")
        serving = {worker.pool for worker in self._list_serving_workers(pools)}

        def change(pool: PreparedPool) -> None:
            pool.state.revision = pool.state.revision.add_adapters({name: adapter})
            if adapter and self._executor.takes_commands and pool not in serving:
                pool.state.untried_adapters.add(name)

        await self._apply(pools, change)
        self._console.info(f"{'Loaded' if adapter else 'Unloaded'} the LoRA adapter {name}.")
        await run_in_thread(self._remove_old_copies)

    async def update_weights(self, request: WeightsRequest) -> None:
        pools = self._find_pools(request.model)
        _check_feature(pools, "weight_updates", "update its weights")
        if not (request.is_rolling or self._executor.takes_commands):
            raise ConfigError("With --dyn-ray, weights are updated only one worker at a time.")
        card = pools[0].card
        weights = await run_in_thread(check_weights, request.path, request.version, card.model_dir)

        def change(pool: PreparedPool) -> None:
            pool.state.revision = replace(pool.state.revision, weights=weights)

        await self._apply(pools, change, request.is_rolling)
        self._console.info(f"{card.name} now has the weights of version {weights.version}.")

    def _find_pools(self, name: str | None) -> list[PreparedPool]:
        names = list(dict.fromkeys(pool.card.name for pool in self._desired))
        name = names[0] if name is None and len(names) == 1 else name
        pools = [pool for pool in self._desired if name in pool.card.names]
        if not pools:
            raise ConfigError(f"The model must be one of this server's: {', '.join(names)}.")
        return pools

    def _check_adapter_name(self, name: str, other_owners: Sequence[PreparedPool]) -> None:
        if not _ADAPTER_NAME.fullmatch(name):
            raise ConfigError("An adapter's name has up to 200 letters, digits and the signs ._/+-")
        if other_owners or any(name in pool.card.names for pool in self._desired):
            raise ConfigError(f"A model or another model's adapter is named {name}. Pick another.")

    async def _apply(
        self,
        pools: Sequence[PreparedPool],
        change: Callable[[PreparedPool], None],
        is_rolling: bool = True,
    ) -> None:
        previous = {pool: (pool.state.revision, set(pool.state.untried_adapters)) for pool in pools}
        for pool in pools:
            change(pool)
            pool.state.is_updating = True
        try:
            await self._update_workers(pools, is_rolling)
        except DynError:
            for pool, (revision, untried) in previous.items():
                pool.state.revision, pool.state.untried_adapters = revision, untried
            if self._executor.takes_commands:
                await self._reconciler.stop_unstarted()
            else:  # An old worker may have made room for the one that failed to start.
                await self._reconciler.roll_back(self._desired)
            try:
                await self._update_workers(pools, is_rolling)
            except DynError as error:
                self._console.error(f"Rolling back to the previous version failed: {error}")
            raise
        finally:
            for pool in pools:
                pool.state.is_updating = False

    def _list_serving_workers(self, pools: Sequence[PreparedPool]) -> list[WorkerReplica]:
        workers, leaving = self._reconciler.workers, self._reconciler.leaving
        return [w for w in workers if w.pool in pools and w.is_serving and w not in leaving]

    async def _update_workers(self, pools: Sequence[PreparedPool], is_rolling: bool) -> None:
        """Update the serving workers. One that starts or restarts gets the revision by itself."""
        while outdated := [
            worker
            for worker in self._list_serving_workers(pools)
            if worker.revision != worker.pool.state.revision
        ]:
            updates = map(self._update_worker, outdated[:1] if is_rolling else outdated)
            # No update is cancelled, since its worker's reply would be taken for the next one's.
            for result in await asyncio.gather(*updates, return_exceptions=True):
                if result is not None:
                    raise result

    async def _update_worker(self, worker: WorkerReplica) -> None:
        if self._executor.takes_commands:
            await worker.apply_revision(worker.pool.state.revision)
        else:
            await self._reconciler.replace_worker(worker, self._desired)

    def _remove_old_copies(self) -> None:
        revisions = (pool.state.revision for pool in self._desired)
        in_use = {path for each in revisions for path in each.list_engine_adapters().values()}
        unused = [path for path in self._copies_dir.glob("*") if str(path) not in in_use]
        for path in sorted(unused, key=lambda path: path.stat().st_mtime)[:-_KEPT_COPIES]:
            shutil.rmtree(path, ignore_errors=True)


def inherit_revisions(old: Sequence[PreparedPool], new: Sequence[PreparedPool]) -> set[str]:
    """Keep updated weights and adapters through a reload, for models with the same files.

    Return the names of the models whose changes are dropped.
    """
    kept = set()
    for pool in new:
        same_files = (each for each in old if each.card.model_dir == pool.card.model_dir)
        source = next(
            (each for each in same_files if {*each.card.names} & {*pool.card.names}), None
        )
        if source:
            _inherit_revision(source, pool)
            kept.add(source.card.name)
    for pool in new:
        _check_inherited_names(pool, new)
    updated = (
        p for p in old if p.state.revision.weights or p.state.revision.list_engine_adapters()
    )
    return {pool.card.name for pool in updated} - kept


def _check_inherited_names(pool: PreparedPool, pools: Sequence[PreparedPool]) -> None:
    taken = {name for each in pools for name in each.card.names}
    for other in pools:
        if other.card.name != pool.card.name:
            adapters = dict.fromkeys(other.probe.adapters, True) | other.state.revision.adapters
            taken.update(filter(adapters.get, adapters))
    for name, adapter in pool.state.revision.adapters.items():
        if adapter and name in taken:
            raise ConfigError(
                f"The reload would give the name of the LoRA adapter {name} to something else too. "
                f"Pick another name, or run `dyn unload-lora {name}` first."
            )


def _inherit_revision(old: PreparedPool, new: PreparedPool) -> None:
    revision, at_launch = old.state.revision, old.probe.adapters
    # An adapter that was loaded and unloaded must not hide one that the new config names.
    adapters = {n: each for n, each in revision.adapters.items() if each or n in at_launch}
    new.state.revision = replace(revision, adapters=adapters)
    new.state.untried_adapters = old.state.untried_adapters & adapters.keys()


def _list_adapters(pool: PreparedPool) -> Sequence[str]:
    state = pool.state
    return state.revision.describe(state.engine).adapters if state.engine else ()


def _check_feature(pools: Sequence[PreparedPool], feature: str, action: str) -> None:
    for pool in pools:
        backend = pool.plan.backend
        if pool.task != "generate":
            raise ConfigError(
                f"{pool.card.name} does not generate text, so it cannot {action}. Use `dyn reload`."
            )
        if pool.plan.settings.nodes.count > 1:
            raise ConfigError(f"An engine on several hosts cannot {action}. Restart it instead.")
        if feature not in backend.features.honoured:
            raise ConfigError(
                f"The {backend.name} backend cannot {action}. Use another backend, or "
                "`dyn reload` with the changed model."
            )
