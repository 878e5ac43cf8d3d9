"""A server's workers as a whole: the first start, scaling, reloading and shutdown."""

import asyncio
from collections.abc import Sequence

from dyn_cli.config.options import OPTIONS
from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.core.tasks import run_in_thread, task_group
from dyn_cli.ipc.control import ModelSpec, StartupPhase
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.base import WorkerDirectory
from dyn_cli.launcher.executors.base import Executor
from dyn_cli.launcher.planning.compatibility import identify_tokenizer
from dyn_cli.launcher.planning.pools import DesiredReplicas, PoolPlan, PreparedPool, plan_pools
from dyn_cli.launcher.planning.preflight import Preflight, RegisterModel
from dyn_cli.launcher.reconciler import Reconciler
from dyn_cli.process.child import ChildExited, drain_children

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
    ) -> None:
        self._context = context
        self._console = context.console
        self._executor = executor
        self._directory = directory
        self._reconciler = Reconciler(context, executor, directory, name_prefix)
        self._desired: DesiredReplicas = {}
        self._change_lock = asyncio.Lock()

    @property
    def has_workers(self) -> bool:
        return bool(self._reconciler.workers)

    @property
    def is_healthy(self) -> bool:
        """Whether all workers serve. Parked workers do not count, since nothing waits for them."""
        workers = [worker for worker in self._reconciler.workers if not worker.is_parked]
        return bool(workers) and all(worker.is_serving for worker in workers)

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

    async def raise_when_all_parked(self) -> None:
        """Raise `LaunchError` once every worker has crashed too often to be restarted."""
        await self._reconciler.raise_when_all_parked()

    async def scale(self, workers: int, pool_name: str | None) -> None:
        """Change the number of workers in a pool. A server with one pool needs no `pool_name`."""
        async with self._change_lock:
            pools = {pool.name: pool for pool in self._desired}
            if pool_name is None and len(pools) == 1:
                (pool_name,) = pools
            if pool_name not in pools:
                names = ", ".join(pools)
                raise ConfigError(f"--pool must name one of this server's pools: {names}.")
            desired = {**self._desired, pools[pool_name]: workers}
            self._executor.check_capacity(desired)
            await self._apply(desired)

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
        async with self._change_lock:
            old_names = set(self._directory.models)
            pools = await run_in_thread(plan_pools, settings, context.machine, context.environ)
            for pool in pools:
                for notice in pool.notices:
                    self._console.info(notice)
            try:
                desired = await self._prepare(pools, self._register_new_model)
                # A model that has several pools takes its settings from the first.
                models = {pool.card.name: pool.model for pool in reversed(list(desired))}
                await self._apply(desired, [models[name] for name in models if name in old_names])
            finally:
                self._directory.retain_models([pool.card.name for pool in self._desired])

    async def stop_supervising(self) -> None:
        """Stop restarting workers. A shutdown calls this first."""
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
        current = {_identify_pool(pool): workers for pool, workers in self._desired.items()}
        desired = {
            pool: current.get(_identify_pool(pool), pool.plan.settings.workers) for pool in prepared
        }
        self._executor.check_capacity(desired)
        for pool in prepared:
            await self._executor.fetch_weights(pool)
        self._console.show_phase("model", StartupPhase("on disk"), done=True)
        return desired

    async def _register_new_model(self, model: ModelSpec) -> None:
        """Register a new model. `_apply` updates a known one, once its new workers serve."""
        known = self._directory.models.get(model.card.name)
        if known is None:
            await self._directory.register_model(model)
        elif identify_tokenizer(known.card) != identify_tokenizer(model.card):
            raise ConfigError(
                f"The reload would change the tokenizer of {model.card.name}, so its open requests "
                "could not migrate. Give the model a new served-model-name, or restart the server."
            )

    async def _apply(
        self, desired: DesiredReplicas, updated_models: Sequence[ModelSpec] = ()
    ) -> None:
        """Reconcile the workers and then update the models. Roll both back on a failure."""
        previous_models = dict(self._directory.models)
        try:
            await self._reconciler.reconcile(desired)
            for model in updated_models:
                await self._directory.register_model(model)
            self._desired = desired
        except DynError as error:
            cause = error.cause if isinstance(error, ChildExited) else error
            self._console.warning(f"{cause} Rolling back to the previous workers.")
            for name, model in previous_models.items():
                if self._directory.models[name] is not model:
                    await self._directory.register_model(model)
            await self._reconciler.roll_back(self._desired)
            raise
        finally:
            await self._reconciler.deregister_stopped()


def _identify_pool(pool: PreparedPool) -> tuple[str, str, int]:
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
