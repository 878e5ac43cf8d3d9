"""The tree of `dyn frontend`: frontends, which it tells of the workers that etcd lists."""

import asyncio
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from dyn_cli.config.settings import Settings
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError, DynError, LinkError
from dyn_cli.core.tasks import Background, race
from dyn_cli.discovery.listings import Follower, Listing
from dyn_cli.launcher.frontends import Frontends
from dyn_cli.launcher.interpreter import Interpreter
from dyn_cli.launcher.plan import Pool
from dyn_cli.launcher.surroundings import Surroundings
from dyn_cli.launcher.workers import EXIT_S
from dyn_cli.link.channel import Channel
from dyn_cli.link.control import ServeModel
from dyn_cli.link.messages import AskModel, ModelFiles, Refusal, ToFrontend, ToWorker
from dyn_cli.link.transport import dial

_RETRY_S = 1
_FETCH_S = 30
_FIRST_LOOK_S = 5
_PLAIN_NAME = re.compile(r"\w[\w.+-]{0,127}", re.ASCII)
_ADDRESS = re.compile(r"(tcp|tls)://([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", re.ASCII)


class Lookout:
    def __init__(
        self,
        settings: Settings,
        frontends: Frontends,
        follower: Follower,
        around: Surroundings,
        tasks: Background,
    ) -> None:
        self._settings = settings
        self._frontends = frontends
        self._follower = follower
        self._around = around
        self._tasks = tasks
        self._sources: dict[str, Listing] = {}
        """For each model, the worker that it was taken from."""
        self._warned: set[str] = set()
        self._has_looked = asyncio.Event()

    @property
    def cards(self) -> list[ModelCard]:
        return [model.card for model in self._frontends.models.values()]

    @property
    def is_whole(self) -> bool:
        return all(role.linked for role in self._frontends.running)

    async def start(self, pools: Sequence[Pool]) -> None:
        """It takes connections once it knows the workers that are there, if etcd answers soon."""
        self._watching = self._tasks.start(race(self._follower.run(), self._keep_up()))
        await self._frontends.start(accepting=False)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_looked.wait(), _FIRST_LOOK_S)
        self._frontends.accept()

    async def heal(self) -> None:
        await race(self._frontends.keep(), asyncio.shield(self._watching))

    async def drain(self) -> None:
        await self._frontends.stop(self._settings.patience.drain_timeout_s + EXIT_S)

    async def scale(self, workers: int, pool_name: str | None) -> None:
        raise ConfigError("This is a dyn frontend, which has no workers. Scale a dyn worker.")

    async def reload(self, settings: Settings) -> None:
        raise ConfigError("This is a dyn frontend, which has no workers. Reload a dyn worker.")

    async def _keep_up(self) -> NoReturn:
        news = self._follower.news
        await news.wait()
        while True:
            news.clear()
            is_done = await self._catch_up(
                list(filter(self._is_sound, self._follower.listings.values()))
            )
            self._has_looked.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), None if is_done else _RETRY_S)

    async def _catch_up(self, listings: Sequence[Listing]) -> bool:
        """False if a model could not be had, which is worth another try."""
        frontends, is_done = self._frontends, True
        for listing in listings:
            if listing.worker.state == "listening" and self._needs_model(listing, listings):
                try:
                    await self._take_model(listing)
                except (DynError, OSError) as error:
                    self._warn(listing, str(error) or "it does not answer")
                    is_done = False
        listed = {}
        for listing in listings:
            if source := self._sources.get(listing.worker.model):
                if source.tokenizer_digest == listing.tokenizer_digest:
                    listed[listing.worker.id] = listing.worker
                else:
                    self._warn(listing, "its tokenizer is not that of the model's other workers")
        for update in listed.values():
            if frontends.workers.get(update.id) != update:
                frontends.announce(update)
        for update in [known for name, known in frontends.workers.items() if name not in listed]:
            frontends.announce(replace(update, state="unlisted"))
        return is_done

    def _needs_model(self, listing: Listing, listings: Sequence[Listing]) -> bool:
        """A model stays as it is while any worker has it so, which suits a rolling update."""
        if (source := self._sources.get(listing.worker.model)) is None:
            return True
        return all(_version(other) != _version(source) for other in chain([listing], listings))

    async def _take_model(self, listing: Listing) -> None:
        assert self._settings.fleet
        link: Channel[ToFrontend, ToWorker]
        async with asyncio.timeout(_FETCH_S):
            streams = await dial(listing.worker.address, self._settings.fleet.links)
            link = Channel(*streams, ToFrontend)
            link.send(AskModel())
            try:
                while not isinstance(reply := await link.receive(), ModelFiles):
                    if isinstance(reply, Refusal):
                        raise reply.error()
            finally:
                await link.close()
        model, name = await asyncio.to_thread(self._settle, reply), listing.worker.model
        if model.card.name != name:
            raise LinkError(f"it serves {model.card.name!r}")
        if (old := self._sources.get(name)) and old.tokenizer_digest != listing.tokenizer_digest:
            del self._sources[name]
            self._frontends.drop_model(name)
        await self._frontends.serve_model(model)
        self._sources[name] = listing
        self._around.display.say(f"Serving {name!r}, as {listing.worker.id} has it.")

    def _settle(self, sent: ModelFiles) -> ServeModel:
        """The worker's plan, with this host's folders. A worker never picks code to run here."""
        model, own = sent.model, {name: s.value for name, s in self._settings.resolved.items()}
        if model.preprocessor.factory != own["dyn-preprocessor"]:
            raise ConfigError("its --dyn-preprocessor is not this frontend's. Give both the same")
        folder = tempfile.mkdtemp(prefix="model-", dir=self._around.files.folder)
        for name, data in sent.files.items():
            if _PLAIN_NAME.fullmatch(name) and not name.endswith(".py"):
                Path(folder, name).write_bytes(data)
        card = replace(model.card, model_dir=folder, tokenizer_dir=folder, trust_remote_code=False)
        if helpers := model.helpers:
            helpers = replace(
                helpers,
                job=replace(helpers.job, card=card, stage=model.preprocessor),
                python=Interpreter.find(own["dyn-python"]).path,
                count=own["dyn-preprocessor-helpers"],
            )
        return replace(model, card=card, helpers=helpers)

    def _is_sound(self, listing: Listing) -> bool:
        """Its id goes into headers and logs."""
        worker = listing.worker
        found = _ADDRESS.fullmatch(worker.address)
        has_address = worker.state != "listening" or (found and int(found[3]) < 2**16)
        return bool(_PLAIN_NAME.fullmatch(worker.id) and has_address)

    def _warn(self, listing: Listing, reason: str) -> None:
        text = f"Warning: {listing.worker.id} cannot be used: {reason.rstrip('.')}."
        if text not in self._warned:
            self._warned.add(text)
            self._around.display.say(text)


def _version(listing: Listing) -> tuple[str, str, str]:
    return listing.worker.model, listing.tokenizer_digest, listing.model_digest
