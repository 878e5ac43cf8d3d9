"""The worker's view of an engine and of a postprocessor, including their optional abilities.

The public `Engine` and `Postprocessor` protocols can never gain a required member, because plug-ins
implement them. Each optional ability is therefore a small protocol of its own. A handle looks the
abilities up once, on the object that the backend returned, before any wrapper hides them. The rest
of the worker just calls the handle.

To add an ability, define its protocol, look it up in the handle's constructor, and give the handle
a method that also covers the case where the ability is missing.
"""

import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar, cast

from dyn_cli.core.backend import Backend, EngineLaunch
from dyn_cli.core.engine import Engine, EngineInfo
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.media import MediaExpansion, MediaItem
from dyn_cli.core.processing import Answer, Postprocessor
from dyn_cli.core.request import Delta, FinishReason, Request
from dyn_cli.ipc.transport import LinkSettings
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.worker.kv_offload import TieredEngine, listen_for_tier_reports
from dyn_cli.worker.kv_sharing import BlockSharing
from dyn_cli.worker.plugins import ValidatingEngine, ValidatingOutputStream

Ability = TypeVar("Ability")


class SupportsWarmUp(Protocol):
    """An engine with start-up work that needs the worker's event loop."""

    async def warm_up(self) -> None:
        """Finish starting. This must succeed before the first request, and may change `info`."""


class SupportsMetrics(Protocol):
    """An engine with Prometheus metrics of its own."""

    def metrics(self) -> Iterable[Any]:
        """Return what `collect()` returns for a prometheus_client registry. Runs on a thread."""


class DeclaresTierReporters(Protocol):
    """An engine whose ranks do not always report on KV offload tiers. By default, they do."""

    @property
    def has_reporters(self) -> bool:
        """Whether each rank will connect to the worker and send `TierReport` messages."""


class SupportsPooling(Protocol):
    """An engine that runs embedding models and classifiers."""

    async def pool(self, request: Request) -> Sequence[float]:
        """Return the embedding or the scores of the request's tokens. Cancelling aborts it."""


class SupportsMedia(Protocol):
    """An engine that takes images, audio or video."""

    async def expand_media(self, item: MediaItem, placeholder: list[int]) -> MediaExpansion:
        """Return the tokens that replace an item's placeholder, or raise `InvalidRequest`."""


class SupportsAdapterChanges(Protocol):
    """An engine that loads LoRA adapters while it serves."""

    async def load_adapter(self, name: str, path: str) -> None:
        """Load an adapter under a name that is new, or raise `ConfigError` and serve on."""

    async def unload_adapter(self, name: str) -> None:
        """Free an adapter that no request uses any more."""


class SupportsWeightUpdates(Protocol):
    """An engine that can load another checkpoint of its model."""

    async def update_weights(self, path: str) -> None:
        """Load the weights. No request runs meanwhile, and any error ends the worker."""


class SupportsSleep(Protocol):
    """An engine that can give up its GPUs' memory. See `EngineInfo.can_sleep`."""

    async def sleep(self) -> None:
        """Free the GPUs, and publish that the device's cache is empty. No request runs."""

    async def wake(self) -> None: ...


class SupportsCacheReset(Protocol):
    """An engine that can empty its device's prefix cache."""

    async def reset_prefix_cache(self) -> bool:
        """Empty the cache and return True, or return False if requests are using it."""


class SupportsReasoningMarkers(Protocol):
    """A postprocessor that can describe a reasoning format that dyn does not know."""

    def reasoning_markers(self) -> tuple[str, str] | None:
        """Return the strings that open and close the reasoning, if the format has such a pair."""


def find_ability(target: object, protocol: Callable[..., Ability]) -> Ability | None:
    """Return `target` if it has every member of `protocol`, and otherwise None.

    `isinstance` is not used, because from Python 3.12 it ignores members that a plug-in provides
    through `__getattr__`.
    """
    members = (name for name in vars(protocol) if not name.startswith("_"))
    if all(getattr(target, name, None) is not None for name in members):
        return cast(Ability, target)
    return None


class EngineHandle:
    """A running engine, with the worker's wrappers around it and its abilities resolved."""

    def __init__(
        self,
        engine: Engine,
        *,
        validate: bool = False,
        offload: tuple[OffloadConfig, socket.socket] | None = None,
    ) -> None:
        """`offload` is the KV tiers' configuration and the socket on which ranks report on them."""
        self._warmable = find_ability(engine, SupportsWarmUp)
        self._metrics_source = find_ability(engine, SupportsMetrics)
        self._reporters = find_ability(engine, DeclaresTierReporters)
        self.pooler = find_ability(engine, SupportsPooling)
        self.media_expander = find_ability(engine, SupportsMedia)
        self.adapter_loader = find_ability(engine, SupportsAdapterChanges)
        self.weight_loader = find_ability(engine, SupportsWeightUpdates)
        self.cache_resetter = find_ability(engine, SupportsCacheReset)
        self.sleeper = find_ability(engine, SupportsSleep)
        self._tiers: TieredEngine | None = None
        self.sharing: BlockSharing | None = None
        """Set by `start_sharing`."""
        if validate:
            engine = ValidatingEngine(engine)
        if offload:
            engine = self._tiers = TieredEngine(engine, *offload)
        self._engine = engine
        # The required members of `Engine`.
        self.generate = engine.generate
        self.run = engine.run
        self.load = engine.load
        self.close = engine.close

    @property
    def info(self) -> EngineInfo:
        return self._engine.info

    @property
    def has_own_transport(self) -> bool:
        """Whether the engine moves a split request's KV itself, instead of dyn's host tiers."""
        return bool(self.info.handoff_format)

    async def warm_up(self) -> None:
        """Do all the start-up work that needs the event loop."""
        if self._warmable is not None:
            await self._warmable.warm_up()
        if self._tiers is not None:
            has_reporters = self._reporters is None or self._reporters.has_reporters
            await self._tiers.connect(has_reporters=has_reporters)

    async def start_sharing(
        self, offload: OffloadConfig, info: EngineInfo, links: LinkSettings | None
    ) -> EngineInfo:
        """Share the host tier with other workers, and return `info` with its addresses."""
        self.sharing = BlockSharing(offload, info.block_size)
        host = self.load()[0].tiers["host"]
        return await self.sharing.start(info, links, host.capacity_blocks * info.block_size)

    def collect_metrics(self) -> Iterable[Any]:
        """Return the engine's own Prometheus metric families. This may block, so use a thread."""
        return () if self._metrics_source is None else self._metrics_source.metrics()


def start_engine(backend: Backend, launch: EngineLaunch) -> EngineHandle:
    """Start a backend's engine. Call this on the main thread, before any event loop runs."""
    validate = backend.validate_outputs
    if launch.offload is None:
        return EngineHandle(backend.start(launch), validate=validate)
    with listen_for_tier_reports(launch.offload) as listener:
        engine = backend.start(launch)
        return EngineHandle(engine, validate=validate, offload=(launch.offload, listener))


class PostprocessorHandle:
    """A postprocessor, with its abilities resolved and its output validated if need be."""

    def __init__(self, postprocessor: Postprocessor, *, validate: bool = False) -> None:
        self._postprocessor = postprocessor
        self._validate = validate
        self._markers_source = find_ability(postprocessor, SupportsReasoningMarkers)

    def begin(self, request: Request) -> OutputStream:
        """Return the stream that turns this request's tokens into deltas."""
        stream = self._postprocessor.begin(request)
        if self._validate:
            return ValidatingOutputStream(stream)
        return stream if isinstance(stream, OutputStream) else _SingleDeltaStream(stream)

    def get_reasoning_markers(self) -> tuple[str, str] | None:
        """Return the strings around the model's reasoning, if the postprocessor knows them."""
        return None if self._markers_source is None else self._markers_source.reasoning_markers()


class _SingleDeltaStream(OutputStream):
    """Adapts a public `Answer`, which returns one delta for each step, to `OutputStream`."""

    def __init__(self, stream: Answer) -> None:
        self._stream = stream

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        return [self._stream.push(token_ids, finish)]
