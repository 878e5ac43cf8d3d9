"""Configures KV offloading for SGLang.

SGLang's own HiCache serves as the host tier. dyn's disk tier sits behind it, as the storage backend
in `storage`.
"""

import argparse
import json

import msgspec
import sglang

from dyn_cli.backends.common.kv_offload import (
    build_offload_error,
    check_block_size,
    non_default_args,
    with_cache_identity,
)
from dyn_cli.backends.sglang.arguments import count_gpus, list_adapters, parse_engine_args
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError

# SGLang's default page size is often 1, which would put each token in a file of its own.
_DEFAULT_PAGE_SIZE = 64
_SET_BY_DYN = (
    *("hicache_size", "hicache_ratio", "hicache_storage_backend"),
    *("hicache_storage_backend_extra_config", "hicache_storage_key_scheme"),
)
_OTHER_CONNECTORS = ("enable_lmcache", "enable_unified_cache_external_linker")
# These arguments do not change the KV values, so they are not part of the disk cache key.
_NOT_IN_CACHE_KEY = """
    model_path tokenizer_path tokenizer_mode download_dir lora_paths random_seed dp_size
    mem_fraction_static max_total_tokens max_running_requests max_queued_requests
    chunked_prefill_size max_prefill_tokens schedule_policy enable_priority_scheduling
    sleep_on_idle stream_interval grammar_backend log_level enable_hierarchical_cache
    hicache_write_policy hicache_storage_prefetch_policy skip_server_warmup
    constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt
""".split()  # noqa: SIM905


def add_hicache(args: argparse.Namespace, launch: EngineLaunch) -> None:
    """Turn on HiCache in `args`, or raise if they conflict with offloading.

    `args` must still be as the user gave them, because they become part of the disk cache key.
    """
    assert launch.offload
    settings = non_default_args(args, parse_engine_args([]), _NOT_IN_CACHE_KEY)
    for name in (*_SET_BY_DYN, *_OTHER_CONNECTORS):
        if name in settings:
            raise build_offload_error(f"--{name.replace('_', '-')} sets up SGLang's own offloading")
    if args.disable_radix_cache:
        raise build_offload_error("--disable-radix-cache turns prefix caching off")
    if launch.offload.host.blocks:
        raise ConfigError(
            "--dyn-kv-host-blocks: SGLang sizes its host tier in bytes. Use --dyn-kv-host-size."
        )
    args.enable_hierarchical_cache = True
    args.hicache_size = max(launch.offload.host.bytes, 1) / count_gpus(args) / 1e9
    if not launch.offload.disk_dir:
        return
    args.page_size = args.page_size or _DEFAULT_PAGE_SIZE
    check_block_size(args.page_size, "--page-size")
    offload = with_cache_identity(
        launch, f"sglang {sglang.__version__}", settings, dict(list_adapters(args))
    )
    args.hicache_storage_backend = "dynamic"
    args.hicache_storage_backend_extra_config = json.dumps(
        {
            "backend_name": "dyn",
            "module_path": "dyn_cli.backends.sglang.storage",
            "class_name": "DynStorage",
            # With these two, SGLang passes each page's tokens and parent along with its key.
            "interface_v1": 1,
            "hicache_storage_pass_prefix_keys": True,
            "prefetch_threshold": args.page_size,
            "offload": msgspec.to_builtins(offload),
        }
    )
