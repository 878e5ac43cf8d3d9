"""Backends that other packages install as plug-ins, run through the `dyn` command."""

import json
import sys

import psutil
import pytest

from tests.support.models import copy_model
from tests.support.plugins import MALFORMED_OUTPUT_PROMPT, install_plugins
from tests.support.server import Server, run_dyn, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dated_server(model, tmp_path_factory):
    env = install_plugins(tmp_path_factory.mktemp("plugin"), dated="DATED")
    with Server(model, "--backend", "dated", "--step-ms", 0, env=env) as server:
        yield server.ready()


def test_the_example_backend_gets_the_router_the_api_and_both_processor_flags(model):
    flags = ("--dyn-backend-preprocessor", "--dyn-backend-postprocessor", "--dyn-workers", 2)
    with Server(model, "--backend", "hello", *flags) as server:
        assert server.ready().stages() == ("engine", "engine")
        responses = [server.chat(stop="Nice") for _ in range(2)]
    texts = {response.json()["choices"][0]["message"]["content"] for response in responses}
    assert texts == {"Hello, world! "}
    assert {response.headers["x-dyn-worker"] for response in responses} == {"worker-0", "worker-1"}


def test_a_plugin_that_cannot_be_used_fails_the_launch(tmp_path):
    result = run_dyn("serve", "--backend", "future", env=install_plugins(tmp_path, future="FUTURE"))
    assert result.returncode == 2
    assert "is written for version 2 of dyn's API" in result.stderr


def test_a_sampling_default_that_the_backend_does_not_support_fails_the_launch(tmp_path):
    directory = copy_model(tmp_path, generation_config={"top_k": 20, "top_p": 1.0})
    result = run_dyn("serve", directory, "--backend", "hello", "--port", 0)
    assert result.returncode == 2
    assert "default sampling sets top_k" in result.stderr


def test_invalid_engine_info_fails_the_launch_and_names_the_field(model, tmp_path):
    env = install_plugins(tmp_path, faulty="FAULTY") | {"FAULTS": "no_blocks"}
    result = run_dyn("serve", model, "--backend", "faulty", "--port", 0, env=env)
    assert result.returncode == 2
    assert "$.block_size" in result.stderr


def test_an_invalid_output_names_the_field_and_fails_only_its_request(dated_server):
    response = dated_server.complete(MALFORMED_OUTPUT_PROMPT)
    assert response.status_code == 500
    assert "$.finish" in response.text
    assert dated_server.complete([14]).status_code == 200


def test_an_untested_engine_version_is_a_warning_at_startup(dated_server):
    assert "Warning: The dated backend is made for version 0.1 to 0.2" in dated_server.log


def test_a_lora_adapter_is_listed_and_routed_only_to_the_worker_that_has_it(model, tmp_path):
    flags = ("--backend", "adapted", "--step-ms", 0, "--served-model-name", "base")
    flags += ("--dyn-workers", 2, "--dyn-max-restarts", 0)
    with Server(model, *flags, env=install_plugins(tmp_path, adapted="ADAPTED")) as server:
        listed = server.ready().http.get("/v1/models").json()["data"]
        assert [(m["id"], m["parent"]) for m in listed] == [("base", None), ("pirate", "base")]
        for _ in range(3):
            response = server.chat(model="pirate")
            assert response.json()["model"] == "pirate"
            assert response.headers["x-dyn-worker"] == "worker-1"

        psutil.Process(server.workers()[1]["pid"]).kill()
        wait_until(lambda: server.workers()[1]["state"] == "parked")
        assert server.chat(model="pirate").status_code == 503
        assert server.chat(model="base").status_code == 200


def test_dyn_backends_lists_built_in_backends_and_plugins_as_json(tmp_path):
    result = run_dyn("backends", "--json", env=install_plugins(tmp_path, future="FUTURE"))
    found = {backend["name"]: backend for backend in json.loads(result.stdout)}
    built_in = ["vllm", "sglang", "trtllm", "transformers", "llamacpp", "sim"]
    assert list(found) == [*built_in, "future", "hello"]
    assert found["transformers"]["version"].startswith("5.")
    assert found["vllm"]["installed"] is False
    assert found["vllm"]["install"].split()[-1] == "vllm"
    assert "seed" in found["hello"]["lacks"]


def test_dyn_backends_shows_which_backends_are_missing_or_broken(tmp_path):
    text = run_dyn("backends", env=install_plugins(tmp_path, future="FUTURE")).stdout
    assert "vllm: not installed" in text
    assert "future: broken" in text
    assert sys.executable in text
