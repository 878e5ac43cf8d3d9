"""The interface between a worker and its running engine."""

from collections.abc import AsyncGenerator, Callable
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

from dyn_cli.core.blocks import CacheEvent, CacheTier
from dyn_cli.core.grammar import GrammarBackend
from dyn_cli.core.kv_offload import TierStats
from dyn_cli.core.media import MediaKind
from dyn_cli.core.model_tasks import ModelTask
from dyn_cli.core.request import EngineOutput, Request, Speculation

_Positive = Annotated[int, Meta(ge=1)]
CacheKnowledge = Literal["events", "predicted", "none"]
"""How the router learns which blocks a rank holds. `none` means that the rank caches nothing."""
PublishEvents = Callable[[int, list[CacheEvent]], None]
"""A function that takes a data-parallel rank and the newest events of that rank's KV cache."""


class EngineInfo(Struct, frozen=True, kw_only=True):
    """The settings with which an engine really runs, which may differ from those it was given."""

    backend: str
    """The name of the backend."""
    version: str
    """The version of the engine."""
    context_length: _Positive
    """The most tokens that a prompt and its output may have together."""
    vocab_size: _Positive
    """The number of token ids that the model accepts."""
    dp_size: _Positive = 1
    """The number of data-parallel ranks, each of which has its own KV cache."""
    block_size: _Positive = 16
    """The number of tokens in each block of the engine's cache events."""
    blocks_per_rank: int = 0
    """The capacity of each rank's KV cache in blocks, or 0 if it is unknown."""
    prefix_caching: bool = True
    """Whether the engine reuses the KV cache of a prefix that it has seen."""
    cache_events: bool = True
    """Whether the engine publishes KV cache events.

    Without events, the router predicts what each rank holds, provided `blocks_per_rank` is known.
    """
    adapters: tuple[str, ...] = ()
    """The names of the loaded LoRA adapters."""
    refusals: dict[str, str] = {}
    """The request fields that the engine's settings rule out, each with a sentence that gives the
    fix.
    """
    reports_speculation: bool = False
    """Whether the engine fills in `EngineOutput.speculation`."""
    takes_backend_options: bool = False
    """Whether the engine reads `Request.backend_options`."""
    grammar_backends: tuple[GrammarBackend, ...] = ()
    """The libraries of `EngineLaunch.grammar_backends` whose grammars the engine enforces, best
    first.
    """
    resumes: bool = False
    """Whether the engine accepts `Request.generated`.

    If it does not, the tokens that a migrated request has already generated are added to its
    prompt.
    """
    max_json_whitespace: int | None = None
    """The longest run of white space in structured JSON, if the engine's flags set one."""
    needs_checkpoints: bool = False
    """Whether a cached prefix is reusable only up to one of the `checkpoints` in its cache events.

    That holds for models that mix full attention with sliding-window or Mamba layers.
    """
    max_prompt_tokens: int | None = None
    """The longest prompt that the engine accepts, if that is less than the context length minus
    one.
    """
    max_running: int | None = None
    """The most requests that one rank runs at once. Frontends hold back those that would queue."""
    isolates_slow_grammars: bool = False
    """Whether other requests go on while a slow grammar's token mask is computed."""
    task: ModelTask = "generate"
    """The job that the engine runs the model for. `embed` and `classify` need the `pool` method."""
    media: dict[MediaKind, int] = {}
    """The most items of each kind that a prompt may have. Any needs the `expand_media` method."""
    hashes_media: bool = False
    """Whether the engine's cache events and KV offloading tell media apart by `MediaItem.digest`.

    If they do not, dyn adds a request's digests to its `cache_salt`. That is safe on any engine,
    but a conversation then shares no prefix with one that has other media.
    """
    can_sleep: bool = False
    """Whether the engine's `sleep` frees its GPUs, so that dyn need not stop an idle worker."""
    weight_version: str = ""
    """The label of weights that were updated while serving. dyn sets it, and the next two."""
    weights_digest: str = ""
    """The digest of those weights."""
    adapter_digests: dict[str, str] = {}
    """The digest of each LoRA adapter that was loaded while serving."""
    handoff_format: dict[str, str] = {}
    """The settings, by name, that a prefill worker and a decode worker must have in common.

    An engine that moves KV between workers by itself fills this in. For others, dyn does.
    """
    max_handoff_tokens: int | None = None
    """The size of a rank's host tier, if handoffs go through it. dyn sets this."""
    needs_handoff: bool = False
    """Whether this decode engine cannot compute a prompt itself."""
    peer_addresses: tuple[str, ...] = ()
    """Where other workers pull from each rank's host tier. dyn sets it, and the next."""
    peer_space: str = ""
    """The digest of the weights and the KV layout. Only workers with the same one are peers."""

    @property
    def cache_knowledge(self) -> CacheKnowledge:
        """How the router learns which blocks this engine's ranks hold."""
        if self.prefix_caching and self.cache_events:
            return "events"
        return "predicted" if self.prefix_caching and self.blocks_per_rank else "none"


class RankLoad(Struct, frozen=True):
    """The load and counters of one data-parallel rank, as the engine itself reports them."""

    running: int = 0
    """The number of requests in the running batch."""
    waiting: int = 0
    """The number of requests in the engine's queue."""
    speculation: Speculation | None = None
    """The speculative decoding totals. If None, the worker adds up the counts of the requests."""
    unplaced_pages: int = 0
    """The total of the pages in cache events that `HashTranslator` could not map to a prefix."""
    tiers: dict[CacheTier, TierStats] = {}
    """The counters of dyn's own host and disk tiers."""
    prefill_tokens_per_s: float = 0
    """The rank's prefill rate, or 0 if it is not known yet. The worker measures it."""
    pull_tokens_per_s: float = 0
    """The rate of the rank's recent pulls from peers, or 0 if it has made none."""


class Engine(Protocol):
    """A running engine, which takes token ids and generates token ids.

    The worker calls every method except `close` on its event loop, so those must not block.

    An engine may have more methods. `async def warm_up()` does work that needs the event loop and
    must succeed before the first request. `def metrics()` returns what `collect()` of a
    prometheus_client registry returns, and is called on a separate thread. `async def
    pool(request)` returns an embedding or a classifier's scores, as a sequence of floats. `async
    def expand_media(item, placeholder)` returns the `MediaExpansion` of one `MediaItem`, given the
    token ids of its placeholder. The coroutines `load_adapter(name, path)` with
    `unload_adapter(name)`, `update_weights(path)`, and `sleep()` with `wake()` change a running
    engine. It has no request during the last three.
    """

    @property
    def info(self) -> EngineInfo:
        """The settings with which the engine runs."""

    def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        """Yield the request's outputs, until one has `finish` set.

        Closing or cancelling the generator must abort the request. The worker closes it at
        `max_tokens` and at any of `stop_token_ids`. If it raises `InvalidRequest` or `EngineError`,
        the client gets that error's message.
        """

    async def run(self, publish: PublishEvents) -> None:
        """Do the engine's background work until cancelled, and raise if the engine dies."""

    def load(self) -> list[RankLoad]:
        """Return the current load of each data-parallel rank."""

    def close(self) -> None:
        """Shut the engine down and free its resources."""
