"""The settings and releases with which TensorRT-LLM cannot offload its KV cache."""

import pytest

from dyn_cli.backends.trtllm.kv_offload import build_connector_options, import_connector_api
from dyn_cli.core.errors import ConfigError


@pytest.mark.parametrize(
    "options",
    [
        {"kv_connector_config": {"connector": "lmcache"}},
        {"enable_attention_dp": True},
        {"speculative_config": {"decoding_type": "NGram"}},
        {"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}},
        {"kv_cache_config": {"host_cache_size": 1}},
        {"kv_cache_config": {"tokens_per_block": 8}},
    ],
)
def test_conflicting_options_are_rejected(options):
    with pytest.raises(ConfigError, match="cannot offload"):
        build_connector_options(options, launch=None)


def test_a_release_that_would_never_start_the_tiers_is_rejected(monkeypatch):
    monkeypatch.delattr(import_connector_api().KvCacheConnectorScheduler, "wait_for_initialization")
    with pytest.raises(ConfigError, match=r"lacks wait_for_initialization.*1\.3\.0rc29 or later"):
        build_connector_options({}, launch=None)
