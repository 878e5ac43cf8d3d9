"""A server's workers as a whole: the first start, scaling, reloading and shutdown."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from dyn_cli.config.options import OPTIONS
from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.core.scaling import WorkerRange
from dyn_cli.core.tasks import run_in_thread, task_group
from dyn_cli.ipc.admin import AdapterRequest, WeightsRequest
from dyn_cli.ipc.control import ModelSpec, StartupPhase
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.base import WorkerDirectory
from dyn_cli.launcher.executors.base import Executor, check_pools_fit
from dyn_cli.launcher.model_updates import ModelUpdater, inherit_revisions
from dyn_cli.launcher.planning.compatibility import identify_tokenizer
from dyn_cli.launcher.planning.pools import (
    DesiredReplicas,
    PoolPlan,
    PreparedPool,
    check_handoff_formats,
    plan_pools,
)
from dyn_cli.launcher.planning.preflight import Preflight, RegisterModel
from dyn_cli.launcher.reconciler import Reconciler
from dyn_cli.launcher.scaling.autoscaler import Autoscaler
from dyn_cli.launcher.scaling.standby import guess_engine_info
from dyn_cli.launcher.scaling.traffic import ModelTraffic
from dyn_cli.process.child import drain_children, get_cause

UNCLEAN_EXIT = "did not exit cleanly"
"""Part of the warning about a worker's failed shutdown. `dyn verify` searches the log for it."""


class Deployment:
    """The pools of a server, with the number of workers that each should have.

    Any task may call `scale` or `reload`. Changes run one at a time, and one that fails is rolled
    back.
    """

    def __init__(
        self,
        context: LaunchContext,
        executor: Executor,
        directory: WorkerDirectory,
        name_prefix: str = "worker",
        traffic: ModelTraffic | None = None,
    ) -> None:
        self._context = context
        self._console = context.console
        self._executor = executor
        self._directory = directory
        self._reconciler = Reconciler(context, executor, directory, name_prefix)
        self._traffic = traffic
        self._autoscaler = traffic and Autoscaler(context, executor, self._reconciler, traffic)
        self._desired: DesiredReplicas = {}
        self._change_lock = asyncio.Lock()

    @property
    def has_workers(self) -> bool:
        """Whether any worker runs, or would be started by a request."""
        return bool(self._reconciler.workers) or self._loads_on_demand

    @property
    def is_healthy(self) -> bool:
        """Whether all workers serve. Parked workers do not count, since nothing waits for them."""
        reconciler = self._reconciler
        workers = [
            worker
            for worker in reconciler.workers
            if worker.serving_since and not (worker.is_parked or worker in reconciler.leaving)
        ]
        return (bool(workers) or self._loads_on_demand) and all(w.is_serving for w in workers)

    @property
    def _loads_on_demand(self) -> bool:
        return not all(p.state.limits.low for p in self._desired if p.plan.role != "prefill")

    async def start(self, pools: Sequence[PoolPlan]) -> None:
        """Start the workers and wait until all of them serve. Raise if any one cannot start."""
        await self._executor.check_host()

        async def register_in_background(model: ModelSpec) -> None:
            registering = tasks.create_task(self._register_new_model(model))
            # Helper processes may fail to start, which should cost no download of weights. dyn's
            # own preprocessor has already been tried, so it can load while the workers start.
            if model.helpers:
                await registering

        async with task_group() as tasks:
            self._desired = await self._prepare(pools, register_in_background)
            await self._reconciler.reconcile(self._desired)
        check_handoff_formats(self._desired)
        self._follow_pools()

    async def autoscale(self) -> None:
        """Keep scaling the pools that have a range of workers. A command goes first."""
        assert self._autoscaler
        assert self._traffic
        while True:
            await self._autoscaler.wait_for_next_round()
            async with self._change_lock:
                if not all(pool.state.limits.is_fixed for pool in self._desired):
                    await self._autoscaler.run_round(await self._traffic.fetch_demands())

    async def raise_when_all_parked(self) -> None:
        """Raise `LaunchError` once every worker has crashed too often to be restarted."""
        await self._reconciler.raise_when_all_parked(lambda: self._loads_on_demand)

    async def scale(self, limits: WorkerRange, pool_name: str | None) -> None:
        """Give a pool a fixed number of workers, or a range. One pool needs no `pool_name`."""
        if not (limits.is_fixed or self._autoscaler):
            raise ConfigError("A dyn worker takes a fixed number of workers, and no range.")
        pool = self._find_pool(pool_name)
        minimums = {each: each.state.limits.low for each in self._desired} | {pool: limits.low}
        check_pools_fit(self._executor, minimums)
        async with self._change([pool]):
            desired = {
                **self._desired,
                pool: min(max(self._desired[pool], limits.low), limits.high),
            }
            previous, pool.state.limits = pool.state.limits, limits
            try:
                self._follow_pools()
                await self._apply(self._shrink_to_fit(desired, minimums))
            except DynError:
                pool.state.limits = previous
                raise

    async def unload(self, pool_name: str | None) -> None:
        """Stop the workers of a pool that is loaded on demand, until its next request."""
        pool = self._find_pool(pool_name)
        if pool.state.limits.low:
            raise ConfigError(
                f"The pool {pool.name} always has a worker. To let it unload, run `dyn scale "
                f"0..{pool.state.limits.high}` first."
            )
        pools = [pool]
        if pool.plan.role == "decode":  # Prefill workers have nothing to do without it.
            same_model = (each for each in self._desired if each.card.name == pool.card.name)
            pools += [p for p in same_model if p.plan.role == "prefill" and not p.state.limits.low]
        workers = [worker for worker in self._reconciler.workers if worker.pool in pools]
        for worker in workers:
            self._reconciler.remove_soon(worker, lambda: None)
        if workers:
            await asyncio.wait([self._reconciler.leaving[worker] for worker in workers])
        for each in pools:
            await self._reconciler.stop_sleeper(each)

    async def update_model(self, request: AdapterRequest | WeightsRequest) -> None:
        """Change a model's adapters or weights. If this raises, the old ones stay in effect."""
        # On one host, no worker is replaced, so the other models can go on scaling meanwhile.
        async with nullcontext() if self._executor.takes_commands else self._change(self._desired):
            updater = ModelUpdater(self._context, self._executor, self._reconciler, self._desired)
            try:
                if isinstance(request, AdapterRequest):
                    await updater.change_adapter(request)
                else:
                    await updater.update_weights(request)
            finally:
                await self._reconciler.deregister_stopped()
        if self._autoscaler:
            self._autoscaler.forget_failures()
        self._follow_pools()

    async def reload(self, settings: ServerSettings) -> None:
        """Replace all workers with new ones. If this raises, the old settings stay in effect."""
        context = self._context
        _check_reloadable(context.settings, settings)
        had_models = not any(pool.plan.settings.model_is_default for pool in self._desired)
        if had_models and any(pool.model_is_default for pool in settings.pools):
            raise ConfigError(
                "The config file no longer names a model, so it may be incomplete. To switch to "
                "dyn's default model, name that in the file."
            )
        async with self._change(self._desired):
            old_names = set(self._directory.models)
            pools = await run_in_thread(plan_pools, settings, context.machine, context.environ)
            for notice in dict.fromkeys(notice for pool in pools for notice in pool.notices):
                self._console.info(notice)
            try:
                desired = await self._prepare(pools, self._register_new_model)
                # A model that has several pools takes its settings from the first.
                models = {pool.card.name: pool.model for pool in reversed(list(desired))}
                updated = [models[name] for name in models if name in old_names]
                swapped = [model for model in updated if self._changes_tokenizer(model)]
                async with self._pause([model.card.name for model in swapped]):
                    await self._apply(desired, [m for m in updated if m not in swapped], swapped)
                    self._follow_pools()
            finally:
                self._directory.retain_models([pool.card.name for pool in self._desired])

    async def stop_supervising(self) -> None:
        """Stop restarting workers. A shutdown calls this first."""
        self._executor.begin_shutdown()
        await self._reconciler.stop_supervising()

    async def drain(self, timeout_s: float) -> None:
        """Ask the workers to exit, and warn about each that has not done so cleanly in time."""
        children = [worker.child for worker in self._reconciler.workers if worker.is_serving]
        if not children:
            return
        self._console.info(f"Waiting up to {timeout_s:g} s for the workers to exit.")
        await drain_children(children, timeout_s)
        for child in children:
            if child.status != 0:
                cause = "Killing it." if child.status is None else child.describe_exit()
                self._console.warning(f"{child.name} {UNCLEAN_EXIT}. {cause}")

    async def _prepare(
        self, pools: Sequence[PoolPlan], register_model: RegisterModel
    ) -> DesiredReplicas:
        """Check the pools, download their weights, and return how many workers each should have."""
        preflight = Preflight(self._context, self._executor)
        # At a reload, the old workers decide where the new ones can go.
        prepared = await preflight.check(pools, register_model, starts_early=not self._desired)
        for name in inherit_revisions(list(self._desired), prepared):
            self._console.warning(
                f"{name} is gone or has other files now, so the reload drops the weights and LoRA "
                "adapters that were loaded while it served."
            )
        old_pools = {_identify_pool(pool): pool for pool in self._desired}
        desired = {}
        for pool in prepared:
            old = old_pools.get(_identify_pool(pool))
            if old:
                pool.state.limits = old.state.limits
            desired[pool] = self._desired[old] if old else pool.state.limits.low
            pool.state.engine = await run_in_thread(guess_engine_info, pool)
        minimums = {pool: pool.state.limits.low for pool in prepared}
        check_pools_fit(self._executor, minimums)
        desired = self._shrink_to_fit(desired, minimums)
        for pool in prepared:
            await self._executor.fetch_weights(pool)
        self._console.show_phase("model", StartupPhase("on disk"), done=True)
        return desired

    async def _register_new_model(self, model: ModelSpec) -> None:
        """Register a new model. `_apply` updates a known one, once its new workers serve."""
        if model.card.name not in self._directory.models:
            await self._directory.register_model(model)
        elif self._changes_tokenizer(model) and not self._traffic:
            raise ConfigError(
                f"The reload would change the tokenizer of {model.card.name}, which other workers "
                "in the cluster may still use. Give the model a new served-model-name."
            )

    def _changes_tokenizer(self, model: ModelSpec) -> bool:
        known = self._directory.models[model.card.name]
        return identify_tokenizer(known.card) != identify_tokenizer(model.card)

    @asynccontextmanager
    async def _change(self, pools: Collection[PreparedPool]) -> AsyncIterator[None]:
        """Keep the autoscaler and other commands out, and bring `_desired` up to date."""
        async with self._change_lock:
            await self._reconciler.settle(pools)
            counts = self._reconciler.count_workers(self._desired)
            self._desired = {pool: max(n, pool.state.limits.low) for pool, n in counts.items()}
            try:
                yield
            finally:
                self._follow_pools()

    def _follow_pools(self) -> None:
        if self._autoscaler:
            self._autoscaler.set_pools(list(self._desired))

    def _pause(self, names: Sequence[str]) -> AbstractAsyncContextManager[None]:
        timeout_s = self._context.settings.fault_tolerance.drain_timeout_s
        return self._traffic.pause(names, timeout_s) if self._traffic else nullcontext()

    def _find_pool(self, name: str | None) -> PreparedPool:
        pools = {pool.name: pool for pool in self._desired}
        generating = [pool for pool in self._desired if pool.plan.role != "prefill"]
        of_model = [
            pool for pool in generating or self._desired if name is None or name in pool.card.names
        ]
        if name not in pools and len(of_model) == 1:
            return of_model[0]
        if name not in pools:
            listed = ", ".join(f"{pool.name} ({pool.card.name})" for pool in self._desired)
            raise ConfigError(f"Name one of this server's pools with --pool: {listed}.")
        return pools[name]

    def _shrink_to_fit(
        self, desired: dict[PreparedPool, int], minimums: dict[PreparedPool, int]
    ) -> dict[PreparedPool, int]:
        """Return `minimums` if the workers that autoscaling has added leave too little room."""
        try:
            self._executor.check_capacity(desired)
        except ConfigError:
            return minimums
        return desired

    async def _apply(
        self,
        desired: DesiredReplicas,
        updated_models: Sequence[ModelSpec] = (),
        swapped_models: Sequence[ModelSpec] = (),
    ) -> None:
        """Reconcile the workers and then update the models. Roll both back on a failure.

        A swapped model has another tokenizer, so its old and new workers cannot serve together.
        """
        previous_models = dict(self._directory.models)
        try:
            for model in swapped_models:
                await self._reconciler.stop_model(model.card.name)
                await self._directory.register_model(model)
            await self._reconciler.reconcile(desired)
            check_handoff_formats(desired)
            for model in updated_models:
                await self._directory.register_model(model)
            self._desired = desired
        except DynError as error:
            self._console.warning(f"{get_cause(error)} Rolling back to the previous workers.")
            for model in swapped_models:
                await self._reconciler.stop_model(model.card.name)
            for name, model in previous_models.items():
                if self._directory.models[name] is not model:
                    await self._directory.register_model(model)
            await self._reconciler.roll_back(self._desired)
            raise
        finally:
            await self._reconciler.deregister_stopped()


def _identify_pool(pool: PreparedPool) -> tuple[str, str, WorkerRange]:
    """Return the values that must stay the same for a reload to keep the count from `dyn scale`.

    The model is among them because an unnamed pool's name is only its position in the file.
    """
    return pool.name, pool.card.name, pool.plan.settings.workers


def _check_reloadable(old: ServerSettings, new: ServerSettings) -> None:
    """Raise if anything differs other than the options of the pools."""
    fixed = [name for name in old.resolved if OPTIONS[name].scope != "pool"]
    changed = [name for name in fixed if old.resolved[name].value != new.resolved[name].value]
    if old.adds_frontends != new.adds_frontends:
        changed = list(dict.fromkeys([*changed, "dyn-frontends"]))
    if changed or old.http != new.http:
        raise ConfigError(
            f"{', '.join(changed or ['The keys in dyn-api-key-file'])} cannot change while the "
            "server is running. Undo that change, or restart the server."
        )
