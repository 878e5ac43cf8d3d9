"""Configures vLLM to offload its KV cache to dyn's host and disk tiers, through `connector`."""

import argparse
import dataclasses
from typing import Any

import msgspec
import vllm
from vllm.config import KVTransferConfig

from dyn_cli.backends.common.kv_offload import (
    build_offload_error,
    check_prefix_caching,
    non_default_args,
    with_cache_identity,
)
from dyn_cli.backends.vllm.arguments import parse_engine_args
from dyn_cli.backends.vllm.flags import NIXL_CONNECTOR
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError

# These arguments do not change the KV values, so they are not part of the disk cache key.
_NOT_IN_CACHE_KEY = """
    model tokenizer tokenizer_mode download_dir lora_modules seed data_parallel_size
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override max_num_seqs
    max_num_batched_tokens enable_chunked_prefill enable_prefix_caching scheduling_policy
    async_scheduling stream_interval structured_outputs_config enable_log_requests
    disable_log_stats aggregate_engine_logging per_request_spec_decode_metrics
    logprobs_mode kv_transfer_config
""".split()  # noqa: SIM905


def add_connector(args: argparse.Namespace, launch: EngineLaunch) -> None:
    """Add dyn's KV connector to `args`, or raise if they conflict with offloading.

    `args` must still be as the user gave them, because they become part of the disk cache key.
    """
    if getattr(args, "kv_offloading_size", None) is not None:
        raise build_offload_error("--kv-offloading-size sets up vLLM's own offloading")
    theirs = args.kv_transfer_config
    if theirs and theirs.kv_connector != NIXL_CONNECTOR:
        raise build_offload_error(
            f"--kv-transfer-config sets up another KV connector, and only {NIXL_CONNECTOR} works "
            "beside dyn's"
        )
    check_prefix_caching(args)
    offload = with_cache_identity(
        launch,
        f"vllm {vllm.__version__}",
        non_default_args(args, parse_engine_args([]), _NOT_IN_CACHE_KEY),
        {module.name: module.path for module in args.lora_modules},
    )
    if offload.disk_dir and args.lora_modules:
        # Keep every adapter in memory. vLLM would reload an evicted adapter from its file, which
        # may no longer match the digest in the cache key.
        args.max_cpu_loras = args.max_cpu_loras or max(args.max_loras, len(args.lora_modules))
        if args.max_cpu_loras < len(args.lora_modules):
            raise build_offload_error("--max-cpu-loras is below the number of LoRA adapters")
    connector = {
        "kv_connector": "DynConnector",
        "kv_connector_module_path": "dyn_cli.backends.vllm.connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": msgspec.to_builtins(
            offload.divide_among(args.data_parallel_size)
        ),
    }
    if theirs:  # The first connector that has a request's KV loads it.
        connector = {
            "kv_connector": "MultiConnector",
            "kv_role": theirs.kv_role,
            "engine_id": theirs.engine_id,
            "kv_connector_extra_config": {"connectors": [_describe_child(theirs), connector]},
        }
    args.kv_transfer_config = KVTransferConfig(**connector, kv_load_failure_policy="recompute")


def _describe_child(config: Any) -> dict[str, Any]:
    """Return a connector's settings without its id, which must follow each rank's engine."""
    return {
        name: value for name, value in dataclasses.asdict(config).items() if name != "engine_id"
    }


def unsupported_layers_error() -> ConfigError:
    return ConfigError(
        "dyn cannot offload this KV cache: the model has layers, such as Mamba's, whose state is "
        "not stored token by token. Remove the --dyn-kv-* options. vLLM's own --kv-offloading-size "
        "works with such models."
    )
