"""The prefill/decode split over vLLM's own NIXL connector, which `--kv-transfer-config` selects."""

import argparse
import os
from typing import Any

import msgspec
import vllm
from msgspec.structs import replace

from dyn_cli.backends.vllm.flags import KV_ROLES, NIXL_CONNECTOR
from dyn_cli.backends.vllm.sampling import build_sampling_params
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.ports import find_free_ports
from dyn_cli.core.request import Request, Sampling


def configure_nixl(args: argparse.Namespace, launch: EngineLaunch) -> bool:
    """Give the user's NIXL connector the worker's role and a port. Return whether there is one."""
    config = args.kv_transfer_config
    if launch.role == "both" or config is None:
        return False
    children = config.kv_connector_extra_config.get("connectors", [])
    nested = [child for child in children if child.get("kv_connector") == NIXL_CONNECTOR]
    if config.kv_connector != NIXL_CONNECTOR and not nested:
        return False
    config.kv_role = KV_ROLES[launch.role]
    for child in nested:
        child["kv_role"] = config.kv_role
    if not any("kv_load_failure_policy" in arg for arg in launch.args):
        config.kv_load_failure_policy = "recompute"
    # With vLLM's defaults, all workers would take one port, and only on loopback.
    os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", launch.host)
    port = find_free_ports(args.data_parallel_size)
    os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_PORT", str(port))
    return True


def describe_handoff_format(config: Any) -> dict[str, str]:
    """Return the main inputs of NIXL's own check, whose failure would show only in the log."""
    return {
        "the engine": f"vllm {vllm.__version__} with NIXL",
        "the model's directory": config.model_config.model,
        "--dtype": str(config.model_config.dtype),
        "--kv-cache-dtype": str(config.cache_config.cache_dtype),
    }


def build_split_params(request: Request) -> Any:
    """Return the `SamplingParams` of either half of a split request."""
    if request.prefills_only:  # The decode engine samples the first token again.
        params = build_sampling_params(
            replace(request, sampling=Sampling(max_tokens=1), grammar=None)
        )
        transfer = {"do_remote_decode": True}
    else:
        params, transfer = build_sampling_params(request), msgspec.msgpack.decode(request.handoff)
    params.extra_args = {"kv_transfer_params": transfer}
    return params


def read_handoff(result: Any) -> bytes:
    """Return the handoff in a prefill's `RequestOutput`, or nothing if it has none yet."""
    return msgspec.msgpack.encode(result.kv_transfer_params) if result.kv_transfer_params else b""
