"""The roles and data paths that pools get from dyn's flags and from the engines' own."""

import json

import pytest

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.planning.pools import plan_pools
from dyn_cli.launcher.planning.split import size_default_host_tier


def plan_worker(backend, *flags):
    args = ["m", "--backend", backend, "--dyn-discovery", "etcd://127.0.0.1:1/x", *flags]
    (pool,) = plan_pools(resolve_settings(args, {}, "worker"), Machine([], [0]), {})
    return pool


def nixl(kv_role):
    return "--kv-transfer-config", json.dumps({"kv_connector": "NixlConnector", "kv_role": kv_role})


@pytest.mark.parametrize(
    ("backend", "flags", "role", "gets_host_tier"),
    [
        ("vllm", ("--dyn-role", "Decode"), "decode", True),
        ("vllm", nixl("kv_producer"), "prefill", False),
        ("vllm", nixl("kv_consumer"), "decode", False),
        ("vllm", nixl("kv_both"), "both", False),
        ("vllm", (*nixl("kv_both"), "--dyn-role", "prefill"), "prefill", False),
        ("sglang", ("--disaggregation-mode=prefill",), "prefill", False),
        ("sglang", ("--disaggregation_mode", "decode"), "decode", False),
    ],
)
def test_a_workers_role_comes_from_either_flag(backend, flags, role, gets_host_tier):
    pool = plan_worker(backend, *flags)
    assert (pool.role, bool(pool.default_host_budget)) == (role, gets_host_tier)


def test_default_host_tiers_share_their_budget():
    sizes = [size_default_host_tier(10 * 2**30, workers).host.bytes for workers in (1, 10)]
    assert sizes == [4 * 2**30, 2**30]


def test_two_flags_with_different_roles_are_rejected():
    with pytest.raises(ConfigError, match="the engine's flags ask for decode"):
        plan_worker("sglang", "--disaggregation-mode", "decode", "--dyn-role", "prefill")
