"""The process tree: how it starts, changes and stops."""

import asyncio
from collections.abc import Sequence

from dyn_cli.config.options import POOL_OPTIONS
from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError, DynError, LaunchError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.tasks import TaskSet, task_group, wait_first
from dyn_cli.ipc.admin import ServerHealth
from dyn_cli.ipc.control import ModelSpec, WorkerUpdate
from dyn_cli.launcher.planning.compatibility import tokenizer_of
from dyn_cli.launcher.planning.kv_offload import check_tiers
from dyn_cli.launcher.planning.pools import PoolPlan, plan_pools
from dyn_cli.launcher.planning.preflight import Introduce, Preflight, PreparedPool
from dyn_cli.launcher.reconciler import LineUp, Reconciler
from dyn_cli.launcher.worker_group import EXIT_S, Site
from dyn_cli.process.child import drain_children

_LAST_ERRORS_S = 2
UNCLEAN_EXIT = "did not exit cleanly"


class Deployment:
    def __init__(self, site: Site, tasks: TaskSet) -> None:
        self._site = site
        self._fault_tolerance = site.settings.fault_tolerance
        self._audience = site.audience
        self._console = site.around.console
        self._crew = Reconciler(site, tasks)
        self._line_up: LineUp = {}

    @property
    def cards(self) -> list[ModelCard]:
        return [model.card for model in self._audience.models.values()]

    @property
    def workers(self) -> list[WorkerUpdate]:
        return list(self._audience.workers.values())

    @property
    def health(self) -> ServerHealth:
        """Parked workers do not count, since they will never serve again."""
        workers = [worker for worker in self._crew.workers if not worker.is_parked]
        if not (workers and all(worker.is_serving for worker in workers)):
            return "healing"
        return "ready" if self._audience.is_informed else "waiting"

    async def start(self, pools: Sequence[PoolPlan]) -> None:
        """Returns once every worker can serve. One that cannot start ends the launch."""
        # First, so that /live and /health answer throughout a long download.
        await self._audience.start()
        await wait_first(self._audience.first_death(), self._start(pools))

    async def heal(self) -> None:
        """Raises once nothing can be served any more."""

        async def outlive_workers() -> None:
            raise await self._crew.all_parked()

        try:
            await wait_first(self._audience.keep(), outlive_workers())
        except LaunchError:
            await self._audience.stop(_LAST_ERRORS_S)  # so that open requests hear of it
            raise

    async def scale(self, workers: int, pool_name: str | None) -> None:
        pools = {pool.name: pool for pool in self._line_up}
        if pool_name is None and len(pools) == 1:
            (pool_name,) = pools
        if pool_name not in pools:
            raise ConfigError(f"--pool must name one of this tree's pools: {', '.join(pools)}.")
        self._crew.check(line_up := {**self._line_up, pools[pool_name]: workers})
        await self._change(line_up)

    async def reload(self, settings: ServerSettings) -> None:
        """If it raises, the old settings serve on."""
        _check_reloadable(self._site.settings, settings)
        site, earlier = self._site, dict(self._audience.models)
        pools = await asyncio.to_thread(
            plan_pools, settings, site.around.machine, site.around.environ
        )
        for notice in (notice for pool in pools for notice in pool.notices):
            self._console.say(notice)
        try:
            line_up = await self._prepare(pools, self._introduce)
            models = {pool.card.name: pool.model for pool in reversed(list(line_up))}
            await self._change(line_up, [m for name, m in models.items() if name in earlier])
            self._audience.put_first(next(iter(line_up)).card.name)
        finally:
            for name in self._audience.models.keys() - {p.card.name for p in self._line_up}:
                self._audience.drop_model(name)

    async def drain(self) -> None:
        """Lets open requests finish, then stops the engines. Nothing is restarted meanwhile."""
        await self._crew.stop_healing()
        if not self._crew.workers:
            return
        await self._audience.stop(self._fault_tolerance.drain_timeout_s + EXIT_S)
        if serving := [worker.child for worker in self._crew.workers if worker.is_serving]:
            has_requests = self._site.settings.role == "worker"  # of others' frontends
            grace_s = EXIT_S + self._fault_tolerance.drain_timeout_s * has_requests
            self._console.say(f"Stopping the workers, which get {grace_s:g} s.")
            await drain_children(serving, grace_s)
        for child in serving:
            if child.status != 0:
                cause = "It is killed." if child.status is None else child.cause()
                self._console.say(f"{child.name} {UNCLEAN_EXIT}. {cause}")

    async def _start(self, pools: Sequence[PoolPlan]) -> None:
        if (tiers := self._site.settings.tiers) and not self._site.settings.ray:
            for notice in await asyncio.to_thread(list, check_tiers(tiers)):
                self._console.say(notice)

        async def introduce(model: ModelSpec) -> None:
            loading = tasks.create_task(self._introduce(model))
            if model.helpers:  # they may fail to start; the survey has tried dyn's own already
                await loading

        async with task_group() as tasks:
            self._line_up = await self._prepare(pools, introduce)
            await self._crew.become(self._line_up)

    async def _prepare(self, pools: Sequence[PoolPlan], introduce: Introduce) -> LineUp:
        site = self._site
        preparation = Preflight(site.settings, site.children, site.around)
        scaled = {_identity(old): workers for old, workers in self._line_up.items()}
        line_up = {
            each: scaled.get(_identity(each), each.pool.settings.workers)
            for each in await preparation.check(pools, introduce)
        }
        self._crew.check(line_up)
        await preparation.fetch_weights()
        return line_up

    async def _introduce(self, model: ModelSpec) -> None:
        """A model that is served already changes only once its new workers have started."""
        if not (known := self._audience.models.get(model.card.name)):
            await self._audience.serve_model(model)
        elif tokenizer_of(known.card) != tokenizer_of(model.card):
            raise ConfigError(
                f"{model.card.name} would get another tokenizer, so its requests could not move. "
                "Give it a new served-model-name, or restart."
            )

    async def _change(self, line_up: LineUp, models: Sequence[ModelSpec] = ()) -> None:
        earlier = dict(self._audience.models)
        try:
            await self._crew.become(line_up)
            for model in models:
                await self._audience.serve_model(model)
            self._line_up = line_up
        except DynError as error:
            cause = str(error).partition("\n")[0].removesuffix(" Its last lines:")
            self._console.say(f"Warning: {cause} The tree goes back to what it was.")
            for name, model in earlier.items():
                if self._audience.models[name] is not model:
                    await self._audience.serve_model(model)
            await self._crew.restore(self._line_up)
            raise
        finally:
            self._crew.forget()


def _identity(pool: PreparedPool) -> tuple[str, str, int]:
    """What `scale` set stands while these do. An unnamed pool's name is only its position."""
    return pool.name, pool.card.name, pool.pool.settings.workers


def _check_reloadable(old: ServerSettings, new: ServerSettings) -> None:
    fixed = [name for name in old.resolved if name not in POOL_OPTIONS]
    changed = [name for name in fixed if old.resolved[name].value != new.resolved[name].value]
    if changed or old.http != new.http:
        raise ConfigError(
            f"{', '.join(changed or ['The keys in dyn-api-key-file'])} cannot change in a running "
            "tree. Undo that, or restart it."
        )
