"""Configures TensorRT-LLM to offload its KV cache to dyn's tiers, through `connector`."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
import tensorrt_llm
from tensorrt_llm.llmapi.llm_args import KvCacheConnectorConfig

from dyn_cli.backends.common.kv_offload import (
    build_offload_error,
    check_block_size,
    with_cache_identity,
)
from dyn_cli.backends.trtllm.release import UPGRADE
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError

# A connector takes no options, so its config travels in an environment variable. The engine passes
# its ranks only the environment variables that have its own prefix.
CONFIG_ENV_VAR = "TRTLLM_DYN_OFFLOAD"

# These options do not change the KV values, so they are not part of the disk cache key.
_NOT_IN_CACHE_KEY = """
    max_batch_size max_num_tokens enable_chunked_prefill stream_interval scheduler_config
    guided_decoding_backend enable_iter_perf_stats telemetry_config
    max_tokens free_gpu_memory_fraction event_buffer_max_size enable_partial_reuse
""".split()  # noqa: SIM905


def build_connector_options(options: Mapping[str, Any], launch: EngineLaunch) -> dict[str, Any]:
    """Return the `LLM` options that add dyn's KV connector, or raise if `options` conflict with it.

    `options` must still be as the user gave them, because they become part of the disk cache key.
    """
    cache = options.get("kv_cache_config") or {}
    _reject_conflicts(options, cache)
    _check_connector_api()
    settings = _select_key_options(options) | {"kv_cache_config": _select_key_options(cache)}
    offload = with_cache_identity(launch, f"trtllm {tensorrt_llm.__version__}", settings)
    os.environ[CONFIG_ENV_VAR] = msgspec.json.encode(offload).decode()
    return {
        "kv_connector_config": KvCacheConnectorConfig(
            connector_module="dyn_cli.backends.trtllm.connector",
            connector_scheduler_class="DynConnectorScheduler",
            connector_worker_class="DynConnectorWorker",
        )
    }


def import_connector_api() -> Any:
    """Import and return the module with the engine's KV connector base classes.

    The module is private to TensorRT-LLM, so a launch without offloading must not depend on it.
    """
    try:
        from tensorrt_llm._torch.pyexecutor.connectors import kv_cache_connector
    except ImportError:  # TensorRT-LLM 1.2 has no `connectors` package
        from tensorrt_llm._torch.pyexecutor import kv_cache_connector
    return kv_cache_connector


def _check_connector_api() -> None:
    """Reject a release that would never start dyn's scheduler, before it loads the weights."""
    if not hasattr(import_connector_api().KvCacheConnectorScheduler, "wait_for_initialization"):
        raise ConfigError(
            f"dyn cannot offload the KV cache of TensorRT-LLM {tensorrt_llm.__version__}: its KV "
            "connector API lacks wait_for_initialization, where dyn sets up the host and disk "
            f"tiers. {UPGRADE}, or leave out the --dyn-kv-* options."
        )


def _select_key_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _NOT_IN_CACHE_KEY}


def _reject_conflicts(options: Mapping[str, Any], cache: Mapping[str, Any]) -> None:
    policy = (options.get("scheduler_config") or {}).get("capacity_scheduler_policy")
    conflicts = {
        "kv_connector_config": options.get("kv_connector_config"),
        "speculative_config": options.get("speculative_config"),
        "enable_attention_dp": options.get("enable_attention_dp"),
        "context_parallel_size": (options.get("context_parallel_size") or 1) > 1,
        f"capacity_scheduler_policy {policy}": policy not in (None, "GUARANTEED_NO_EVICT"),
        "kv_cache_config.host_cache_size": cache.get("host_cache_size"),
        "kv_cache_config.max_attention_window": cache.get("max_attention_window"),
        "kv_cache_config.enable_block_reuse off": cache.get("enable_block_reuse") is False,
        # NVFP4 keeps its scales outside the tensor that the connector copies.
        "kv_cache_config.dtype nvfp4": cache.get("dtype") == "nvfp4",
    }
    for setting, is_set in conflicts.items():
        if is_set:
            raise build_offload_error(f"dyn's connector does not work with {setting}")
    if cache.get("tokens_per_block"):
        check_block_size(cache["tokens_per_block"], "kv_cache_config.tokens_per_block")
