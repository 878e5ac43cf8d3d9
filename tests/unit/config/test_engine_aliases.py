import json

import pytest

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from tests.support.dry_run import dry_run


@pytest.mark.parametrize(
    ("args", "frontends"),
    [
        (["--api-server-count=3"], 3),
        (["--tokenizer-worker-num", "2"], 2),
        (["--dyn-frontends", "4", "--api-server-count", "1"], 4),
    ],
)
def test_api_server_count_is_dyn_frontends(args, frontends):
    assert resolve_settings(args, {}).frontends == frontends


def test_a_pool_or_a_worker_may_restate_a_frontend_flags_default(config):
    text = "dyn-frontends: 2\npools:\n- {api-server-count: 1, response-role: assistant}"
    assert resolve_settings(config(text), {}).frontends == 2
    with pytest.raises(ConfigError, match="Move it to the top"):
        resolve_settings(config("pools:\n- api-server-count: 2"), {})
    worker = ["--dyn-discovery", "etcd://h/n", "--api-server-count", "1"]
    assert resolve_settings(worker, {}, "worker").pools


def test_vllm_api_key_applies_only_without_another_key():
    environ = {"VLLM_API_KEY": "theirs"}
    assert resolve_settings([], environ).http.api_keys == ("theirs",)
    assert resolve_settings(["--api-key", "ours"], environ).http.api_keys == ("ours",)
    assert resolve_settings([], {"VLLM_API_KEY": ""}).http.api_keys == ()
    assert "theirs" not in json.dumps(dry_run(**environ))


def test_a_port_overrides_a_socket_of_lower_precedence(config):
    file = config("uds: /run/a.sock\nport: 1")
    assert resolve_settings(file, {}).http.uds == "/run/a.sock"
    assert resolve_settings([*file, "--port", "0"], {}).http.uds is None


def test_sglangs_openai_defaults_are_the_neutral_ones():
    (pool,) = resolve_settings(["--sampling-defaults", "openai"], {}).pools
    assert pool.generation_config == "vllm"
