"""Backends from other packages, and what dyn says of every backend."""

import json
import subprocess
import sys

import psutil
import pytest

from dyn_cli import api
from dyn_cli.backends import sim
from dyn_cli.launcher.planning.interpreter import Installation
from tests.support.engines import ROOT
from tests.support.models import copy_model
from tests.support.plugins import DATED, install
from tests.support.server import Server, run_dyn, wait_until

pytestmark = pytest.mark.slow


def test_the_example_gets_the_router_the_api_and_both_processor_flags(model):
    flags = ("--dyn-backend-preprocessor", "--dyn-backend-postprocessor", "--dyn-workers", 2)
    with Server(model, "--backend", "hello", *flags) as server:
        assert server.ready().stages() == ("engine", "engine")
        responses = [server.chat(stop="Nice") for _ in range(2)]
        assert {r.json()["choices"][0]["message"]["content"] for r in responses} == {
            "Hello, world! "
        }
        assert {r.headers["x-dyn-worker"] for r in responses} == {"worker-0", "worker-1"}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("FUTURE", "plugin 2.0 is written for version 2 of dyn's API, and this dyn has version 1"),
        ("MISSING", "cannot be loaded: AttributeError"),
        ("FAULTY", "must be a dyn_cli.api.Backend named future"),
    ],
)
def test_a_plugin_that_does_not_fit_is_refused_at_start(tmp_path, target, message):
    result = run_dyn("serve", "--backend", "future", env=install(tmp_path, future=target))
    assert (result.returncode, message in result.stderr) == (2, True)


def test_a_misspelt_feature_is_an_error():
    with pytest.raises(ValueError, match="temprature: no such feature"):
        api.Features(honoured={"temprature"})


def test_a_default_that_the_backend_cannot_honour_ends_the_launch(tmp_path):
    folder = copy_model(tmp_path, generation_config={"top_k": 20, "top_p": 1.0})
    result = run_dyn("serve", folder, "--backend", "hello", "--port", 0)
    assert (result.returncode, "default sampling sets top_k" in result.stderr) == (2, True)


def test_an_adapter_is_listed_and_goes_only_to_the_worker_that_holds_it(model, tmp_path):
    flags = (
        "--backend",
        "adapted",
        "--step-ms",
        0,
        "--dyn-workers",
        2,
        "--served-model-name",
        "base",
        "--dyn-max-restarts=0",
    )
    with Server(model, *flags, env=install(tmp_path, adapted="ADAPTED")) as server:
        listed = server.ready().http.get("/v1/models").json()["data"]
        assert [(m["id"], m["parent"]) for m in listed] == [("base", None), ("pirate", "base")]
        responses = [server.chat(model="pirate") for _ in range(3)]
        assert {(r.json()["model"], r.headers["x-dyn-worker"]) for r in responses} == {
            ("pirate", "worker-1")
        }

        psutil.Process(server.workers()[1]["pid"]).kill()
        wait_until(lambda: server.workers()[1]["state"] == "parked")
        assert [server.chat(model=name).status_code for name in ("pirate", "base")] == [503, 200]


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.1.0rc1", False), ("0.2.9+cpu", False), ("0.10.0", True), ("0.0.9", True), ("", True)],
)
def test_versions_outside_the_tested_range(version, warns):
    assert bool(Installation(DATED, version, []).warnings) == warns
    assert Installation(sim.BACKEND, None, []).warnings == []


def test_an_untested_version_is_a_warning_at_start(model, tmp_path):
    with Server(model, "--backend", "dated", env=install(tmp_path, dated="DATED")) as server:
        assert "Warning: The dated backend is made for version 0.1 to 0.2" in server.ready().log


def test_dyn_backends(tmp_path):
    env = install(tmp_path, future="FUTURE")
    found = {b["name"]: b for b in json.loads(run_dyn("backends", "--json", env=env).stdout)}
    assert list(found) == ["vllm", "sglang", "trtllm", "transformers", "sim", "future", "hello"]
    assert found["transformers"]["version"].startswith("5.")
    assert (found["vllm"]["installed"], found["vllm"]["install"].split()[-1]) == (False, "vllm")
    assert "seed" in found["hello"]["lacks"]
    text = run_dyn("backends", env=env).stdout
    assert all(line in text for line in ("vllm: not installed", "future: broken", sys.executable))


def test_the_docs_table_is_what_the_backends_declare():
    script, page = ROOT / "scripts/docs/feature_table.py", (ROOT / "docs/backends.md").read_text()
    assert subprocess.check_output([sys.executable, script, "--print"], text=True) in page


def test_a_plugins_bad_records_are_named_and_cost_no_other_request(model, tmp_path):
    env = install(tmp_path, faulty="FAULTY")
    with Server(model, "--backend", "faulty", "--step-ms", 0, env=env | {"FAULTS": ""}) as server:
        response = server.ready().complete([13])
        assert (response.status_code, "$.finish" in response.text) == (500, True)
        assert server.complete([14]).status_code == 200
    result = run_dyn(
        "serve", model, "--backend", "faulty", "--port", 0, env=env | {"FAULTS": "no_blocks"}
    )
    assert (result.returncode, "$.block_size" in result.stderr) == (2, True)
