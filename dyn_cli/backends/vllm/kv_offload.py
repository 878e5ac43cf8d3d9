"""The settings that put dyn's tiers under vLLM."""

import argparse

import msgspec
import vllm
from vllm.config import KVTransferConfig

from dyn_cli.backends.common.kv_offload import (
    check_prefix_caching,
    non_default_args,
    offload_error,
    with_cache_identity,
)
from dyn_cli.backends.vllm.arguments import parse
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError

_HARMLESS = """
    model tokenizer tokenizer_mode download_dir lora_modules seed data_parallel_size
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override max_num_seqs
    max_num_batched_tokens enable_chunked_prefill enable_prefix_caching scheduling_policy
    async_scheduling stream_interval structured_outputs_config enable_log_requests
    disable_log_stats aggregate_engine_logging per_request_spec_decode_metrics
    logprobs_mode
""".split()  # noqa: SIM905


def add_connector(args: argparse.Namespace, launch: EngineLaunch) -> None:
    """`args` are as the user gave them."""
    for name in ("kv_transfer_config", "kv_offloading_size"):
        if getattr(args, name, None) is not None:
            flag = name.replace("_", "-")
            raise offload_error(f"--{flag} sets up another connector, and vLLM takes one")
    check_prefix_caching(args)
    offload = with_cache_identity(
        launch,
        f"vllm {vllm.__version__}",
        non_default_args(args, parse([]), _HARMLESS),
        {module.name: module.path for module in args.lora_modules},
    )
    if offload.disk_dir and args.lora_modules:
        # vLLM would read an adapter again after evicting it, and its file may have changed by then.
        args.max_cpu_loras = args.max_cpu_loras or max(args.max_loras, len(args.lora_modules))
        if args.max_cpu_loras < len(args.lora_modules):
            raise offload_error("--max-cpu-loras is below the number of adapters")
    args.kv_transfer_config = KVTransferConfig(
        kv_connector="DynConnector",
        kv_connector_module_path="dyn_cli.backends.vllm.connector",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config=msgspec.to_builtins(offload.among(args.data_parallel_size)),
    )


def cannot_offload_layers() -> ConfigError:
    return ConfigError(
        "dyn cannot offload this KV cache: the model has layers, such as Mamba's, whose state is "
        "not stored token by token. Remove the --dyn-kv-* options. vLLM's own --kv-offloading-size "
        "works with such models."
    )
