"""Pools, `dyn scale` and `dyn reload`, while clients keep sending requests."""

import json
import re

import pytest
import yaml

from tests.support.load import under_load
from tests.support.server import Server, join_text

pytestmark = pytest.mark.slow


@pytest.fixture
def configure(model, tmp_path):
    """Return a function that writes the config file, and returns the flags that name it."""

    def write(**keys):
        base = {"model": str(model), "backend": "sim", "served-model-name": "red", "step-ms": 5}
        overrides = {name.replace("_", "-"): value for name, value in keys.items()}
        path = tmp_path / "dyn.yaml"
        path.write_text(yaml.safe_dump(base | overrides))
        return "--config", path

    return write


def describe_workers(server):
    return [(w["id"], w["engine"]["block_size"], w["state"]) for w in server.workers()]


def test_scaling_and_reloading_lose_no_request(configure):
    with Server(*configure()) as server, under_load(server.ready()):
        assert len(json.loads(server.command("scale", 3, "--json").stdout)["workers"]) == 3
        assert server.command("scale", 2).returncode == 0
        assert describe_workers(server) == [("worker-0", 16, "ready"), ("worker-1", 16, "ready")]

        configure(block_size=32, served_model_name=["red", "crimson"])
        assert server.command("reload").stdout.count("worker-") == 2
        reloaded = [("worker-3", 32, "ready"), ("worker-4", 32, "ready")]
        assert (describe_workers(server), server.chat(model="crimson").status_code) == (
            reloaded,
            200,
        )

        for keys, cause in [
            ({"num_blocks": 1, "max_model_len": 99}, "holds only 16 tokens"),
            ({"block_sise": 8}, "Did you mean --block-size?"),
            ({"dyn_router": "random"}, "dyn-router cannot change"),
            ({"dyn_preprocessor": "missing:make"}, "missing"),
        ]:
            configure(**keys)
            result = server.command("reload")
            assert (result.returncode, cause in result.stderr.splitlines()[-1]) == (2, True)
            assert [rest for _, *rest in describe_workers(server)] == [[32, "ready"]] * 2


def test_without_room_for_a_spare_the_old_worker_stops_first_and_a_rollback_restores_it(configure):
    tier = {"dyn_kv_host_size": "1MiB"}
    with Server(*configure(**tier)) as server, under_load(server.ready()):
        configure(**tier, num_blocks=1, max_model_len=99)
        result = server.command("reload")
        assert result.returncode == 2
        assert re.search(r"\[dyn\] Warning: .* Rolling back to the previous workers", result.stderr)
        assert describe_workers(server) == [("worker-2", 16, "ready")]
        configure(**tier, dyn_workers=2)
        assert server.command("reload").returncode == 0
        hosts = [w["ranks"][0]["tiers"]["host"]["capacity_blocks"] for w in server.workers()]
        assert hosts == [512, 512]
        assert server.command("scale", 4).returncode == 0
        hosts = [w["ranks"][0]["tiers"]["host"]["capacity_blocks"] for w in server.workers()]
        assert hosts == [256] * 4


def test_pools_serve_by_name_and_requests_migrate_between_those_of_one_model(configure):
    pools = [{"name": "a"}, {"name": "b", "block-size": 32}, {"served-model-name": "blue"}]
    with Server(*configure(pools=pools), "--dyn-max-restarts", 0) as server:
        listed = server.ready().http.get("/v1/models").json()["data"]
        assert [model["id"] for model in listed] == ["red", "blue"]
        assert server.chat(model="blue").headers["x-dyn-worker"] == "worker-2"
        assert "a (red), b (red), pool-2 (blue)" in server.command("scale", 2).stderr
        with under_load(server):
            server.signal_busy_worker()
        configure(pools=[*pools[:2], {"served-model-name": "green"}])
        assert server.command("reload").returncode == 0
        statuses = [server.chat(model=name).status_code for name in ("red", "green", "blue")]
        assert (statuses, server.states()) == ([200, 200, 404], ["ready"] * 3)


def test_a_reload_reorders_shortens_and_removes_under_open_streams(configure):
    red, blue, green = ({"served-model-name": name} for name in ("red", "blue", "green"))
    endless = {"ignore_eos": True, "max_tokens": 8000}
    with Server(*configure(pools=[red, blue], dyn_drain_timeout=0.1, step_ms=50)) as server:
        assert "pool-1" in server.ready().command("scale", 2, "--pool", "pool-1").stdout
        with server.stream(**endless) as shortened, server.stream(**endless, model="blue") as cut:
            pools = [green, red | {"max-model-len": 3000, "step-ms": 0}]
            configure(pools=pools, dyn_drain_timeout=0.1, step_ms=50)
            assert server.command("reload").returncode == 0
            assert 2900 < len(join_text(shortened).split()) < 3000
            assert "blue is no longer served" in list(cut)[-2]["error"]["message"]
        assert server.chat(max_tokens=1).json()["model"] == "green"
        assert sorted(worker["model"] for worker in server.workers()) == ["green", "red"]
