"""The tree of `dyn frontend`: frontends, which it tells of the workers that etcd lists."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from msgspec.structs import replace

from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.tasks import TaskSet, task_group, wait_first
from dyn_cli.etcd.registrations import RegistrationWatcher, WorkerRegistration
from dyn_cli.ipc.admin import ServerHealth
from dyn_cli.ipc.control import WorkerUpdate
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.frontend_group import FrontendGroup
from dyn_cli.launcher.models.remote import PLAIN_NAME, fetch_model_from_worker
from dyn_cli.launcher.planning.pools import PoolPlan
from dyn_cli.launcher.worker_group import EXIT_S

_RETRY_S = 1
_FIRST_LOOK_S = 5
_ADDRESS = re.compile(r"(tcp|tls)://([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", re.ASCII)


class EtcdWatcher:
    def __init__(
        self,
        settings: ServerSettings,
        frontends: FrontendGroup,
        follower: RegistrationWatcher,
        around: LaunchContext,
        tasks: TaskSet,
    ) -> None:
        self._settings = settings
        self._frontends = frontends
        self._follower = follower
        self._around = around
        self._tasks = tasks
        self._sources: dict[str, WorkerRegistration] = {}
        """For each model, the worker that it was taken from."""
        self._taking: set[str] = set()
        self._failed: set[str] = set()
        self._warned: set[str] = set()
        self._has_looked = asyncio.Event()

    @property
    def cards(self) -> list[ModelCard]:
        return [model.card for model in self._frontends.models.values()]

    @property
    def workers(self) -> list[WorkerUpdate]:
        return list(self._frontends.workers.values())

    @property
    def health(self) -> ServerHealth:
        return "ready" if all(role.linked for role in self._frontends.running) else "waiting"

    async def start(self, pools: Sequence[PoolPlan]) -> None:
        """It takes connections once it knows the workers that are there, if etcd answers soon."""
        self._watching = self._tasks.start(wait_first(self._follower.run(), self._keep_up()))
        await self._frontends.start(accepting=False)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_looked.wait(), _FIRST_LOOK_S)
        self._frontends.accept()

    async def heal(self) -> None:
        await wait_first(self._frontends.keep(), asyncio.shield(self._watching))

    async def drain(self) -> None:
        await self._frontends.stop(self._settings.fault_tolerance.drain_timeout_s + EXIT_S)

    async def scale(self, workers: int, pool_name: str | None) -> None:
        raise ConfigError("This is a dyn frontend, which has no workers. Scale a dyn worker.")

    async def reload(self, settings: ServerSettings) -> None:
        raise ConfigError("This is a dyn frontend, which has no workers. Reload a dyn worker.")

    async def _keep_up(self) -> NoReturn:
        news = self._follower.news
        async with task_group() as tasks:
            while True:
                await news.wait()
                news.clear()
                listings = list(filter(self._is_sound, self._follower.listings.values()))
                # Beside this loop, so that a worker that does not answer holds no other up.
                for name, offers in outdated_models(self._sources, listings).items():
                    if name not in self._taking:
                        self._taking.add(name)
                        tasks.create_task(self._take_any(name, offers))
                self._announce(listings)
                if self._taking <= self._failed:
                    self._has_looked.set()

    def _announce(self, listings: Sequence[WorkerRegistration]) -> None:
        frontends, listed = self._frontends, {}
        for listing in listings:
            if source := self._sources.get(listing.worker.model):
                if source.tokenizer_digest == listing.tokenizer_digest:
                    listed[listing.worker.id] = listing.worker
                elif listing.worker.model not in self._taking:
                    self._warn(listing, "its tokenizer is not that of the model's other workers")
        for update in listed.values():
            if frontends.workers.get(update.id) != update:
                frontends.announce(update)
        for update in [known for name, known in frontends.workers.items() if name not in listed]:
            frontends.announce(replace(update, state="unlisted"))

    async def _take_any(self, name: str, offers: Sequence[WorkerRegistration]) -> None:
        for listing in offers:
            try:
                await self._take_model(listing)
                break
            except (DynError, OSError) as error:
                self._warn(listing, str(error) or "it does not answer")
        else:
            self._failed.add(name)
            await asyncio.sleep(_RETRY_S)
        self._taking.remove(name)
        self._follower.news.set()

    async def _take_model(self, listing: WorkerRegistration) -> None:
        name = listing.worker.model
        model = await fetch_model_from_worker(
            listing.worker, self._settings, self._around.files.folder
        )
        if (old := self._sources.get(name)) and old.tokenizer_digest != listing.tokenizer_digest:
            del self._sources[name]
            self._frontends.drop_model(name)
        await self._frontends.serve_model(model)
        self._sources[name] = listing
        self._around.console.say(f"Serving {name!r}, as {listing.worker.id} has it.")

    def _is_sound(self, listing: WorkerRegistration) -> bool:
        """Its id goes into headers and logs."""
        worker = listing.worker
        if not PLAIN_NAME.fullmatch(worker.id):
            return False
        found = _ADDRESS.fullmatch(worker.address)
        if worker.state == "listening" and not (found and int(found[3]) < 2**16):
            self._warn(listing, f"{worker.address!r} is no address")
            return False
        return True

    def _warn(self, listing: WorkerRegistration, reason: str) -> None:
        text = f"Warning: {listing.worker.id} cannot be used: {reason.rstrip('.')}."
        if text not in self._warned:
            self._warned.add(text)
            self._around.console.say(text)


def outdated_models(
    sources: Mapping[str, WorkerRegistration], listings: Sequence[WorkerRegistration]
) -> dict[str, list[WorkerRegistration]]:
    """Those that must be taken from a worker, each with the workers that have it.

    A model stays as it is while any worker has it so, which suits a rolling update.
    """
    versions = set(map(_version, listings))
    current = {name for name, source in sources.items() if _version(source) in versions}
    offers = defaultdict(list)
    for listing in listings:
        if listing.worker.state == "listening" and listing.worker.model not in current:
            offers[listing.worker.model].append(listing)
    return offers


def _version(listing: WorkerRegistration) -> tuple[str, str, str]:
    return listing.worker.model, listing.tokenizer_digest, listing.model_digest
