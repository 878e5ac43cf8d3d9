"""The settings that put dyn's tiers under TensorRT-LLM."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
import tensorrt_llm
from tensorrt_llm.llmapi.llm_args import KvCacheConnectorConfig

from dyn_cli.backends.common.kv_offload import check_block_size, offload_error, with_cache_identity
from dyn_cli.backends.trtllm.release import UPGRADE
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError

# A connector has no options, and the engine hands only variables of its own prefix to its ranks.
VARIABLE = "TRTLLM_DYN_OFFLOAD"

_HARMLESS = """
    max_batch_size max_num_tokens enable_chunked_prefill stream_interval scheduler_config
    guided_decoding_backend enable_iter_perf_stats telemetry_config
    max_tokens free_gpu_memory_fraction event_buffer_max_size enable_partial_reuse
""".split()  # noqa: SIM905


def connector_options(options: Mapping[str, Any], launch: EngineLaunch) -> dict[str, Any]:
    """`options` are as the user gave them."""
    cache = options.get("kv_cache_config") or {}
    _check(options, cache)
    _check_connector_api()
    settings = _that_matter(options) | {"kv_cache_config": _that_matter(cache)}
    offload = with_cache_identity(launch, f"trtllm {tensorrt_llm.__version__}", settings)
    os.environ[VARIABLE] = msgspec.json.encode(offload).decode()
    return {
        "kv_connector_config": KvCacheConnectorConfig(
            connector_module="dyn_cli.backends.trtllm.connector",
            connector_scheduler_class="DynScheduler",
            connector_worker_class="DynWorker",
        )
    }


def _check_connector_api() -> None:
    """Reject a release that would never start dyn's scheduler, before it loads the weights."""
    # The module is private to TensorRT-LLM, so a launch without offloading must not depend on it.
    from dyn_cli.backends.trtllm.connector_api import kv_cache_connector

    if not hasattr(kv_cache_connector.KvCacheConnectorScheduler, "wait_for_initialization"):
        raise ConfigError(
            f"dyn cannot offload the KV cache of TensorRT-LLM {tensorrt_llm.__version__}: its KV "
            "connector API lacks wait_for_initialization, where dyn sets up the host and disk "
            f"tiers. {UPGRADE}, or leave out the --dyn-kv-* options."
        )


def _that_matter(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _HARMLESS}


def _check(options: Mapping[str, Any], cache: Mapping[str, Any]) -> None:
    policy = (options.get("scheduler_config") or {}).get("capacity_scheduler_policy")
    obstacles = {
        "kv_connector_config": options.get("kv_connector_config"),
        "speculative_config": options.get("speculative_config"),
        "enable_attention_dp": options.get("enable_attention_dp"),
        "context_parallel_size": (options.get("context_parallel_size") or 1) > 1,
        f"capacity_scheduler_policy {policy}": policy not in (None, "GUARANTEED_NO_EVICT"),
        "kv_cache_config.host_cache_size": cache.get("host_cache_size"),
        "kv_cache_config.max_attention_window": cache.get("max_attention_window"),
        "kv_cache_config.enable_block_reuse off": cache.get("enable_block_reuse") is False,
        "kv_cache_config.dtype nvfp4": cache.get("dtype") == "nvfp4",  # its scales are elsewhere
    }
    for setting, applies in obstacles.items():
        if applies:
            raise offload_error(f"dyn's connector does not work with {setting}")
    if size := cache.get("tokens_per_block"):
        check_block_size(size, "kv_cache_config.tokens_per_block")
