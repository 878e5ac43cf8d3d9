"""What a launch was asked for, as frozen records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dyn_cli.config.cluster import ClusterSettings, ServerRole
from dyn_cli.config.http import ApiSettings, HttpSettings
from dyn_cli.config.limits import FaultToleranceSettings, RequestLimits
from dyn_cli.config.sources import EngineFlag, OptionValue
from dyn_cli.core.kv_offload import TierCapacity
from dyn_cli.core.model_card import ContentFormat

DEFAULT = "default"


@dataclass(frozen=True, slots=True)
class ProcessorSettings:
    engine: bool | None
    """None allows the engine's code as a fallback, and False forbids it."""
    factory: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessingSettings:
    pre: ProcessorSettings
    post: ProcessorSettings
    helpers: int
    tool_parser: str
    reasoning_parser: str
    tool_parser_plugin: str | None
    reasoning_parser_plugin: str | None
    stop_in_reasoning: bool


@dataclass(frozen=True, slots=True)
class KvOffloadSettings:
    host: TierCapacity
    disk: TierCapacity
    disk_dir: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolSettings:
    """Identical workers: one model on one engine."""

    name: str
    model: str
    model_is_default: bool
    names: tuple[str, ...]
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
    template_kwargs: Mapping[str, Any] | None
    generation_config: str
    generation_overrides: Mapping[str, Any] | None
    preferred_sampling: Mapping[str, Any] | None
    max_logprobs: int
    allow_auto_truncate: bool
    processing: ProcessingSettings
    backend: str | None
    python: str | None
    workers: int
    gpus: tuple[str, ...]
    log_speculation: bool
    log_outputs: bool
    log_deltas: bool
    grammar_backend: str
    grammar_timeout_s: float
    file_notices: Sequence[str]
    file_flags: Sequence[EngineFlag]
    pool_flags: Sequence[EngineFlag]
    command_line_flags: Sequence[EngineFlag]
    resolved: Mapping[str, OptionValue]


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerSettings:
    http: HttpSettings
    api: ApiSettings
    role: ServerRole
    cluster: ClusterSettings | None
    pools: tuple[PoolSettings, ...]
    tiers: KvOffloadSettings | None
    frontends: int
    name: str | None
    detach: bool
    log_format: str
    router: str
    token_cache_size: int
    ready_file: str | None
    fault_tolerance: FaultToleranceSettings
    limits: RequestLimits
    dry_run: bool
    json: bool
    resolved: Mapping[str, OptionValue]
    """Every option by name, with its origin, as the first pool has them."""

    @property
    def ray(self) -> str | None:
        return self.cluster.ray if self.cluster else None
