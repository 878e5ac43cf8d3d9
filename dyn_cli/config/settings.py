"""The resolved settings of a server, as frozen records.

Most fields hold one option each, which `options/table.py` describes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dyn_cli.config.cluster import ClusterSettings, ServerRole
from dyn_cli.config.http import ApiSettings, HttpSettings
from dyn_cli.config.limits import AutoscalingSettings, FaultToleranceSettings, RequestLimits
from dyn_cli.config.nodes import NodeSettings
from dyn_cli.config.sources import EngineFlag, OptionValue
from dyn_cli.config.tracing import TracingSettings
from dyn_cli.core.kv_offload import TierCapacity
from dyn_cli.core.kv_transfer import WorkerRole
from dyn_cli.core.media import MediaAccess
from dyn_cli.core.model_card import ContentFormat
from dyn_cli.core.scaling import WorkerRange
from dyn_cli.ipc.transport import LinkSettings


@dataclass(frozen=True, slots=True)
class ProcessorSettings:
    """The user's choice of code for the preprocessor or the postprocessor."""

    engine: bool | None
    """True requires the engine's code, False forbids it, and None allows it as a fallback."""
    factory: str | None
    """The `MODULE:FACTORY` of a custom processor."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessingSettings:
    """The settings for turning requests into token ids, and token ids into responses."""

    pre: ProcessorSettings
    post: ProcessorSettings
    helpers: int
    """The number of helper processes for a preprocessor that is not dyn's own."""
    tool_parser: str
    reasoning_parser: str
    tool_parser_plugin: str | None
    reasoning_parser_plugin: str | None
    stop_in_reasoning: bool


@dataclass(frozen=True, slots=True)
class KvOffloadSettings:
    """The capacity of the KV cache's host and disk tiers."""

    host: TierCapacity
    disk: TierCapacity
    disk_dir: str | None
    """None if there is no disk tier."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSettings:
    """The settings of a pool: a group of identical workers that run one model on one engine."""

    name: str
    model: str
    model_is_default: bool
    names: tuple[str, ...]
    """The names under which the model is served. The first is the primary one."""
    revision: str | None
    tokenizer: str | None
    tokenizer_revision: str | None
    tokenizer_mode: str
    download_dir: str | None
    hf_token: str | None = field(repr=False)
    trust_remote_code: bool
    chat_template: str | None
    chat_template_name: str | None
    content_format: ContentFormat
    allow_control_tokens: bool
    template_kwargs: Mapping[str, Any] | None
    generation_config: str
    generation_overrides: Mapping[str, Any] | None
    preferred_sampling: Mapping[str, Any] | None
    max_logprobs: int
    allow_auto_truncate: bool
    media_access: MediaAccess
    processing: ProcessingSettings
    backend: str | None
    python: str | None
    workers: WorkerRange
    role: WorkerRole | None
    """None leaves the role to the engine's own flags."""
    nodes: NodeSettings
    otlp_traces_endpoint: str | None
    idle_timeout_s: float
    gpus: tuple[str, ...]
    log_speculation: bool
    log_outputs: bool
    log_deltas: bool
    grammar_backend: str
    grammar_timeout_s: float
    file_notices: Sequence[str]
    """Messages about settings that have no effect."""
    file_flags: Sequence[EngineFlag]
    """The engine's flags from the top level of the config file."""
    pool_flags: Sequence[EngineFlag]
    """The engine's flags from this pool's entry in the file, which override `file_flags`."""
    command_line_flags: Sequence[EngineFlag]
    """The engine's flags from the command line, which override all others."""
    resolved: Mapping[str, OptionValue]
    """The value and the origin of every option for this pool, by name."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSettings:
    """Everything that a `dyn serve`, `dyn frontend` or `dyn worker` was asked to run."""

    http: HttpSettings
    api: ApiSettings
    role: ServerRole
    cluster: ClusterSettings | None
    """None for a server on a single machine."""
    pools: tuple[PoolSettings, ...]
    """Empty for `dyn frontend`, which starts no workers."""
    tiers: KvOffloadSettings | None
    """None if KV cache offloading is off."""
    shares_kv: bool
    kv_port: int
    frontends: int
    adds_frontends: bool
    """Whether `--dyn-frontends` is unset, so that more are added while they are busy."""
    name: str | None
    detach: bool
    log_format: str
    log_level: Literal["info", "warning", "error"]
    log_max_size: int
    tracing: TracingSettings | None
    router: str
    min_split_tokens: int
    autoscaling: AutoscalingSettings
    token_cache_size: int
    ready_file: str | None
    fault_tolerance: FaultToleranceSettings
    limits: RequestLimits
    dry_run: bool
    json: bool
    resolved: Mapping[str, OptionValue]
    """The value and the origin of every option, by name. Pool options are the first pool's."""

    @property
    def is_follower(self) -> bool:
        """Whether this launcher runs a further host of another launcher's engine."""
        return any(pool.nodes.rank for pool in self.pools)

    @property
    def links(self) -> LinkSettings | None:
        """The settings for links between hosts, or None for a server on a single machine."""
        return self.cluster.links if self.cluster else None
