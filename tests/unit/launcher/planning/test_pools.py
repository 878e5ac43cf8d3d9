"""The `pools` of a config file, from their keys to each worker's engine arguments."""

import json

import pytest

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.planning.dry_run import format_dry_run
from dyn_cli.launcher.planning.pools import plan_pools
from tests.support.engines import ROOT


def test_a_pools_keys_override_the_files_and_flags_override_both():
    args = ["--config", str(ROOT / "configs/pools.yaml"), "--dyn-workers", "2", "--seed", "1"]
    settings = resolve_settings([*args, "--dry-run", "--json"], {})
    report = format_dry_run(settings, plan_pools(settings, Machine([], [0]), {}))
    workers = json.loads(report)["workers"]
    assert [(w["id"], w["pool"], w["engine_args"][2:]) for w in workers[1:3]] == [
        ("worker-1", "vllm", ["--max-model-len", "2048", "--seed", "1"]),
        ("worker-2", "sglang", ["--context-length", "2048", "--seed", "1"]),
    ]


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ([{"port": 1}], "applies to the whole server"),
        ([{"name": "a"}, {"name": "a"}], "two pools are named a"),
        ({"a": {}}, "must be a list"),
        ([{"workers": 2}], "dyn-workers"),
    ],
)
def test_a_mistake_in_the_pools_is_rejected(tmp_path, pools, message):
    config = tmp_path / "dyn.yaml"
    config.write_text(json.dumps({"backend": "sim", "pools": pools}))
    with pytest.raises(ConfigError, match=message):
        resolve_settings(["--config", str(config)], {})
