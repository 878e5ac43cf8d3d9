"""The narrow protocol between the worker and a running engine."""

from collections.abc import AsyncGenerator, Callable
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

from dyn_cli.core.blocks import CacheEvent, CacheTier
from dyn_cli.core.grammar import GrammarBackend
from dyn_cli.core.kv_offload import TierStats
from dyn_cli.core.request import EngineOutput, Request, Speculation

_Positive = Annotated[int, Meta(ge=1)]
CacheKnowledge = Literal["events", "predicted", "none"]
"""How the router learns what a rank holds. With `none`, it holds nothing."""
PublishEvents = Callable[[int, list[CacheEvent]], None]
"""Takes a data-parallel rank and what just happened to its cache."""


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What the engine really runs with, which may differ from what it was asked for."""

    backend: str
    version: str
    context_length: _Positive
    vocab_size: _Positive
    dp_size: _Positive = 1
    block_size: _Positive = 16
    """Of the blocks in its cache events."""
    blocks_per_rank: int = 0
    prefix_caching: bool = True
    cache_events: bool = True
    """If not, and it has `blocks_per_rank`, the router predicts what they hold."""
    adapters: tuple[str, ...] = ()
    """The names of its LoRA adapters."""
    refusals: dict[str, str] = {}
    """Request fields that its settings rule out, each with the fix as a sentence."""
    reports_speculation: bool = False
    """Whether outputs carry their request's `speculation`."""
    takes_backend_options: bool = False
    grammar_backends: tuple[GrammarBackend, ...] = ()
    """Those of `EngineLaunch.grammar_backends` whose `Grammar` it enforces, the best first."""
    resumes: bool = False
    """Whether it takes `Request.generated`. If not, a moved answer becomes part of the prompt."""
    max_json_whitespace: int | None = None
    """The longest run of white space in structured JSON, if the engine's flags set one."""
    needs_checkpoints: bool = False
    """Whether a cached prefix is reusable only up to one of the `checkpoints` in its cache events.

    That holds for models that mix full attention with sliding-window or Mamba layers.
    """
    max_prompt_tokens: int | None = None
    """The longest prompt that the engine takes, if that is less than the context minus one."""

    @property
    def cache_knowledge(self) -> CacheKnowledge:
        if self.prefix_caching and self.cache_events:
            return "events"
        return "predicted" if self.prefix_caching and self.blocks_per_rank else "none"


class RankLoad(Struct, frozen=True):
    """A rank's requests, as the engine itself counts them."""

    running: int = 0
    waiting: int = 0
    speculation: Speculation | None = None
    """Since the start. Without it, the worker adds up what the requests report."""
    unplaced_pages: int = 0
    """Since the start: those in its cache events that `HashTranslator` had to leave out."""
    tiers: dict[CacheTier, TierStats] = {}
    """Of dyn's own host and disk tiers."""


class Engine(Protocol):
    """Every method but `close` is called on the worker's event loop and must not block it.

    An engine may also have `async def warm_up()`, for what needs that loop and must succeed before
    the first request. And it may have `def metrics()`, which returns what `collect()` does for a
    prometheus_client registry. That one is called on a thread.
    """

    @property
    def info(self) -> EngineInfo: ...

    def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        """Yields until an output has `finish`. Closing or cancelling it aborts the request.

        The worker also closes it at `max_tokens` and at any of `stop_token_ids`. A `RequestError`
        reaches the client as it is.
        """

    async def run(self, publish: PublishEvents) -> None:
        """Does any background work, until cancelled. Raises if the engine dies."""

    def load(self) -> list[RankLoad]: ...

    def close(self) -> None: ...
