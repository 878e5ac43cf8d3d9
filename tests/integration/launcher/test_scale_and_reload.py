"""Pools, `dyn scale` and `dyn reload`, while clients keep asking."""

import json

import pytest
import yaml

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from tests.support.engines import ROOT
from tests.support.load import under_load
from tests.support.models import copy_model
from tests.support.server import Server, run_dyn, text_of


@pytest.fixture
def configure(model, tmp_path):
    def write(**keys):
        base = {"model": str(model), "backend": "sim", "served-model-name": "red", "step-ms": 5}
        own = {name.replace("_", "-"): value for name, value in keys.items()}
        (path := tmp_path / "dyn.yaml").write_text(yaml.safe_dump(base | own))
        return "--config", path

    return write


def line_up(server):
    return [(w["id"], w["engine"]["block_size"], w["state"]) for w in server.workers()]


@pytest.mark.slow
def test_scaling_and_reloading_lose_no_request(configure):
    with Server(*configure()) as server, under_load(server.ready()):
        assert len(json.loads(server.command("scale", 3, "--json").stdout)["workers"]) == 3
        assert server.command("scale", 2).returncode == 0
        assert line_up(server) == [("worker-0", 16, "ready"), ("worker-1", 16, "ready")]

        configure(block_size=32, served_model_name=["red", "crimson"])
        assert server.command("reload").stdout.count("worker-") == 2
        reloaded = [("worker-3", 32, "ready"), ("worker-4", 32, "ready")]
        assert (line_up(server), server.chat(model="crimson").status_code) == (reloaded, 200)

        for keys, cause in [
            ({"num_blocks": 1, "max_model_len": 99}, "holds only 16 tokens"),
            ({"block_sise": 8}, "Did you mean --block-size?"),
            ({"dyn_router": "random"}, "dyn-router cannot change"),
            ({"dyn_preprocessor": "missing:make"}, "missing"),
        ]:
            configure(**keys)
            result = server.command("reload")
            assert (result.returncode, cause in result.stderr.splitlines()[-1]) == (2, True)
            assert [rest for _, *rest in line_up(server)] == [[32, "ready"]] * 2


@pytest.mark.slow
def test_without_room_for_a_spare_the_old_worker_goes_first_and_comes_back(configure):
    tier = {"dyn_kv_host_size": "1MiB"}
    with Server(*configure(**tier)) as server, under_load(server.ready()):
        assert "--dyn-kv-host-size" in server.command("scale", 2).stderr
        configure(**tier, num_blocks=1, max_model_len=99)
        assert server.command("reload").returncode == 2
        assert line_up(server) == [("worker-2", 16, "ready")]
        configure(**tier, dyn_workers=2)
        assert server.command("reload").returncode == 0
        hosts = [w["ranks"][0]["tiers"]["host"]["capacity_blocks"] for w in server.workers()]
        assert hosts == [512, 512]


@pytest.mark.slow
def test_pools_serve_by_name_and_requests_move_between_those_of_one_model(configure):
    pools = [{"name": "a"}, {"name": "b", "block-size": 32}, {"served-model-name": "blue"}]
    with Server(*configure(pools=pools), "--dyn-max-restarts", 0) as server:
        listed = server.ready().http.get("/v1/models").json()["data"]
        assert [model["id"] for model in listed] == ["red", "blue"]
        assert server.chat(model="blue").headers["x-dyn-worker"] == "worker-2"
        assert "a, b, pool-2" in server.command("scale", 2).stderr
        with under_load(server):
            server.strike()
        configure(pools=[*pools[:2], {"served-model-name": "green"}])
        assert server.command("reload").returncode == 0
        statuses = [server.chat(model=name).status_code for name in ("red", "green", "blue")]
        assert (statuses, server.states()) == ([200, 200, 404], ["ready"] * 3)


@pytest.mark.slow
def test_a_reload_reorders_shortens_and_removes_under_open_streams(configure):
    red, blue, green = ({"served-model-name": name} for name in ("red", "blue", "green"))
    endless = {"ignore_eos": True, "max_tokens": 8000}
    with Server(*configure(pools=[red, blue], dyn_drain_timeout=0.1, step_ms=50)) as server:
        assert "pool-1" in server.ready().command("scale", 2, "--pool", "pool-1").stdout
        with server.stream(**endless) as shortened, server.stream(**endless, model="blue") as cut:
            pools = [green, red | {"max-model-len": 3000, "step-ms": 0}]
            configure(pools=pools, dyn_drain_timeout=0.1, step_ms=50)
            assert server.command("reload").returncode == 0
            assert 2900 < len(text_of(shortened).split()) < 3000
            assert "blue is no longer served" in list(cut)[-2]["error"]["message"]
        assert server.chat(max_tokens=1).json()["model"] == "green"
        assert sorted(worker["model"] for worker in server.workers()) == ["green", "red"]


@pytest.mark.slow
def test_one_name_cannot_have_two_tokenizers(configure, tmp_path):
    other = copy_model(tmp_path / "other", tokenizer={"normalizer": {"type": "Lowercase"}})
    result = run_dyn("serve", *configure(pools=[{}, {"model": str(other)}]), "--port", 0)
    assert (result.returncode, "their tokenizers differ" in result.stderr) == (2, True)


def test_a_pools_keys_beat_the_files_and_flags_beat_both():
    flags = ("--config", ROOT / "configs/pools.yaml", "--dyn-workers", 2, "--seed", 1)
    workers = json.loads(run_dyn("serve", *flags, "--dry-run", "--json").stdout)["workers"]
    assert [(w["id"], w["pool"], w["engine_args"][2:]) for w in workers[1:3]] == [
        ("worker-1", "vllm", ["--max-model-len", "2048", "--seed", "1"]),
        ("worker-2", "sglang", ["--context-length", "2048", "--seed", "1"]),
    ]


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ([{"port": 1}], "for the whole tree"),
        ([{"name": "a"}, {"name": "a"}], "two pools are named a"),
        ({"a": {}}, "must be a list"),
        ([{"workers": 2}], "dyn-workers"),
    ],
)
def test_mistakes_in_pools(configure, pools, message):
    with pytest.raises(ConfigError, match=message):
        resolve_settings(list(map(str, configure(pools=pools))), {})
