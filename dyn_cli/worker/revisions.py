"""Brings a running engine to the weights and adapters that the launcher wants."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.revision import (
    ModelRevision,
    WeightsRevision,
    fingerprint_files,
    list_weight_files,
)
from dyn_cli.core.tasks import TaskSet
from dyn_cli.worker.handles import EngineHandle

# Frontends hear of a change a moment after the worker has made it, and may still send the old name.
_UNLOAD_DELAY_S = 2


class RevisionLoader:
    """Changes one engine. Engines load an adapter again if a request names it, so one that is no
    longer wanted is unloaded only when it has had no request for a moment.
    """

    def __init__(
        self, engine: EngineHandle, card: ModelCard, requests: Counter[str | None], tasks: TaskSet
    ) -> None:
        """`requests` counts the running requests by their adapter."""
        self.revision = ModelRevision()
        self._engine = engine
        self._card = card
        self._requests = requests
        self._tasks = tasks
        self._at_launch = engine.info.adapters
        self._loaded = set(self._at_launch)
        self._lock = asyncio.Lock()

    async def check(self, revision: ModelRevision) -> None:
        """Raise `ConfigError` if the engine cannot change in this way. Nothing has happened yet."""
        backend = self._engine.info.backend
        if revision.weights and not self._engine.weight_loader:
            raise ConfigError(f"The {backend} backend cannot update its weights. Use `dyn reload`.")
        if revision.list_engine_adapters() and not self._engine.adapter_loader:
            raise ConfigError(f"The {backend} backend cannot load LoRA adapters while it serves.")
        if revision.weights and revision.weights != self.revision.weights:
            await asyncio.to_thread(_check_unchanged, revision.weights)

    async def apply(self, revision: ModelRevision) -> None:
        """Load what is new in `revision`. After a `ConfigError`, the engine serves as before."""
        async with self._lock:
            for name, path in revision.list_engine_adapters().items():
                if name not in self._loaded:
                    assert self._engine.adapter_loader
                    await self._engine.adapter_loader.load_adapter(name, path)
                    self._loaded.add(name)
            if revision.weights != self.revision.weights:
                await self._update_weights(revision.weights)
            self.revision = revision
        for name in self._loaded - set(self._list_wanted_adapters()):
            self._tasks.start(self._unload_when_unused(name))

    async def _update_weights(self, weights: WeightsRevision | None) -> None:
        assert self._engine.weight_loader
        path = weights.path if weights else self._card.model_dir
        try:
            await self._engine.weight_loader.update_weights(path)
            if weights:
                await asyncio.to_thread(_check_unchanged, weights)
        except Exception as error:  # The engine may now have some of each checkpoint.
            raise LaunchError(f"loading the weights in {path} failed: {error}") from error

    def _list_wanted_adapters(self) -> Iterable[str]:
        yield from (name for name in self._at_launch if name not in self.revision.adapters)
        yield from self.revision.list_engine_adapters()

    async def _unload_when_unused(self, name: str) -> None:
        await asyncio.sleep(_UNLOAD_DELAY_S)
        while self._requests[name]:  # noqa: ASYNC110 (a request's end must cost nothing more)
            await asyncio.sleep(_UNLOAD_DELAY_S)
        async with self._lock:
            if name in self._loaded - set(self._list_wanted_adapters()):
                assert self._engine.adapter_loader
                self._loaded.remove(name)
                await self._engine.adapter_loader.unload_adapter(name)


def _check_unchanged(weights: WeightsRevision) -> None:
    """Reject files that were overwritten, since their KV would be cached under the old digest."""
    if fingerprint_files(list_weight_files(weights.path)) != weights.digest:
        raise ConfigError(
            f"The weights of version {weights.version} in {weights.path} have changed or are gone. "
            "Run `dyn update-weights` again, and write each checkpoint to a new directory."
        )
