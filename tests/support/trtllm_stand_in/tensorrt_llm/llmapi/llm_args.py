"""A selection of the real options. Unknown ones are errors at every level."""

from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

TOKENIZER_ALIASES = {"deepseek_v32": "tensorrt_llm.tokenizer.deepseek_v32.DeepseekV32Tokenizer"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class KvCacheConfig(_Strict):
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    tokens_per_block: PositiveInt = 32
    max_tokens: PositiveInt | None = None
    max_attention_window: list[PositiveInt] | None = None
    free_gpu_memory_fraction: float | None = Field(0.9, ge=0, le=1)
    host_cache_size: NonNegativeInt | None = None
    event_buffer_max_size: NonNegativeInt = 0
    kv_events_config: dict | None = None
    dtype: Literal["auto", "fp8", "nvfp4"] = "auto"


class KvCacheConnectorConfig(_Strict):
    connector_module: str
    connector_scheduler_class: str
    connector_worker_class: str


class WaitingQueuePolicy(StrEnum):
    FCFS = "fcfs"
    PRIORITY = "priority"


class SchedulerConfig(_Strict):
    capacity_scheduler_policy: Literal["GUARANTEED_NO_EVICT", "MAX_UTILIZATION"] = (
        "GUARANTEED_NO_EVICT"
    )
    waiting_queue_policy: WaitingQueuePolicy = WaitingQueuePolicy.FCFS


class NGramDecodingConfig(_Strict):
    decoding_type: Literal["NGram"]
    max_draft_len: PositiveInt


class CudaGraphConfig(_Strict):
    batch_sizes: list[int] | None = None
    enable_padding: bool = False


class TelemetryConfig(_Strict):
    disabled: bool = False


class TorchLlmArgs(_Strict):
    model: str
    tokenizer: str | None = None
    tokenizer_mode: Literal["auto", "slow"] = "auto"
    custom_tokenizer: str | None = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    revision: str | None = None
    tokenizer_revision: str | None = None
    backend: Literal["pytorch"] = "pytorch"
    dtype: str = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    generation_config: Literal["auto", "trtllm"] = "trtllm"

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    moe_expert_parallel_size: int | None = None
    moe_cluster_parallel_size: int | None = None
    gpus_per_node: int | None = None
    enable_attention_dp: bool = False
    enable_locality_domains: bool = False
    orchestrator_type: Literal["rpc", "ray"] | None = None

    max_batch_size: PositiveInt | None = 2048
    max_num_tokens: PositiveInt | None = 8192
    max_seq_len: PositiveInt | None = None
    max_beam_width: int | None = 1
    enable_chunked_prefill: bool = False
    stream_interval: PositiveInt = 1
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    kv_connector_config: KvCacheConnectorConfig | None = None
    scheduler_config: SchedulerConfig = SchedulerConfig()
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()
    speculative_config: NGramDecodingConfig | None = None
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    lora_config: dict | None = None
    cache_transceiver_config: dict | None = None
    mm_encoder_only: bool = False
    encode_only: bool = False

    enable_iter_perf_stats: bool = False
    num_postprocess_workers: int = 0
    num_serve_frontends: int = 1
    postprocess_tokenizer_dir: str | None = None
    post_processor_hook: str | None = None
    reasoning_parser: str | None = None
    otlp_traces_endpoint: str | None = None
    agent_percentage: float = 0.0
    agent_types: str | None = None
    env_overrides: dict[str, Any] | None = None
    telemetry_config: TelemetryConfig = TelemetryConfig()

    @model_validator(mode="after")
    def _grammars_need_a_tokenizer(self):
        if self.guided_decoding_backend and self.skip_tokenizer_init:
            raise ValueError("guided decoding needs the tokenizer")
        return self
