"""LoRA adapters and weights that change while `sim` workers serve. Each changes sim's replies."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.lora import make_adapter
from tests.support.models import copy_model_with_tokens
from tests.support.plugins import install_plugins
from tests.support.server import Server, join_text, wait_until
from tests.support.tiers import complete_greedily, make_prompt
from tests.support.tiny_models import FOR_ENGINES, make_tiny_model

pytestmark = pytest.mark.slow

PROMPT = make_prompt(0, 65)
ADMIN = {"Authorization": "Bearer trainer"}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directories = [tmp_path_factory.mktemp("checkpoint") for _ in range(3)]
    for seed, directory in enumerate(directories):
        make_tiny_model(directory, seed=seed, **FOR_ENGINES)
    return directories


@pytest.fixture
def server(checkpoints):
    flags = ("--backend", "sim", "--served-model-name", "red", "--step-ms", 2, "--dyn-workers", 2)
    with Server(checkpoints[0], *flags, "--dyn-admin-key", "trainer") as server:
        yield server.ready()


def ask_every_worker(server, **fields):
    """Return the distinct pairs of weight version and text that the workers give."""
    replies = {}
    while len(replies) < len(server.workers()):
        with ThreadPoolExecutor(4) as threads:
            for response in threads.map(lambda _: server.chat(max_tokens=20, **fields), range(4)):
                assert response.is_success, response.text
                replies[response.headers["x-dyn-worker"]] = (
                    response.headers.get("x-dyn-weight-version"),
                    response.json()["choices"][0]["message"]["content"],
                )
    return set(replies.values())


def restart_a_worker(server):
    psutil.Process(server.workers()[0]["pid"]).kill()
    wait_until(lambda: any(worker["restarts"] for worker in server.workers()))
    server.wait_until_all_ready()


def test_restarted_and_added_workers_get_the_adapter_and_the_weights(server, checkpoints, tmp_path):
    (base,) = ask_every_worker(server)
    adapter = make_adapter(tmp_path / "adapter", checkpoints[0])
    assert server.command("load-lora", "odd", adapter).returncode == 0
    assert server.command("update-weights", checkpoints[1], "--version", "v1").returncode == 0
    (updated,), (adapted,) = ask_every_worker(server), ask_every_worker(server, model="odd")
    assert (base[0], updated[0], adapted[0]) == (None, "v1", "v1")
    assert len({base[1], updated[1], adapted[1]}) == 3

    restart_a_worker(server)
    assert server.command("scale", 3).returncode == 0
    assert ask_every_worker(server, model="odd") == {adapted}
    assert server.command("reload").returncode == 0
    assert ask_every_worker(server, model="odd") == {adapted}

    assert server.command("unload-lora", "odd").returncode == 0
    assert server.chat(model="odd").status_code == 404
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["red"]
    assert "No LoRA adapter is named odd" in server.command("unload-lora", "odd").stderr


@pytest.mark.parametrize("order", [(), ("--all-at-once",)], ids=["rolling", "all at once"])
def test_no_response_mixes_two_versions(server, checkpoints, order):
    seen, is_done = set(), False

    def keep_streaming():
        body = {"prompt": "Hello", "stream": True, "max_tokens": 100, "ignore_eos": True}
        while not is_done:
            response = server.http.post("/v1/completions", json=body)
            assert response.text.endswith("data: [DONE]\n\n"), response.text
            lines = response.text.split("\n\n")[:-2]
            text = "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines)
            seen.add((response.headers.get("x-dyn-weight-version"), text))

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_streaming) for _ in range(4)]
        try:
            for n in (1, 2):
                wait_until(lambda n=n: len(seen) >= n)
                result = server.command("update-weights", checkpoints[n], "--version", n, *order)
                assert result.returncode == 0, result.stderr
                assert {version for version, _ in ask_every_worker(server)} == {str(n)}
            wait_until(lambda: len(seen) >= 3)
        finally:
            is_done = True
    assert [client.result() for client in clients] == [None] * 4
    assert sorted(str(version) for version, _ in seen) == ["1", "2", "None"]


def test_the_routes_need_their_key_and_a_rejected_update_changes_nothing(
    server, checkpoints, tmp_path
):
    def post(route, headers=ADMIN, **body):
        return server.http.post(route, json=body, headers=headers)

    adapter = {"lora_name": "odd", "lora_path": str(tmp_path)}
    assert post("/v1/load_lora_adapter", {}, **adapter).status_code == 401
    before = ask_every_worker(server)
    for rejected in (
        post("/v1/load_lora_adapter", **adapter),
        post("/v1/load_lora_adapter", **adapter | {"lora_name": "red"}),
        post("/update_weights_from_disk", model_path=str(tmp_path / "gone")),
        post("/update_weights_from_disk", model_path="a\0b"),
    ):
        assert rejected.status_code == 400, rejected.text
    assert ask_every_worker(server) == before

    for seed in (0, 1):  # The second adapter has the first one's name and path.
        make_adapter(tmp_path, checkpoints[0], seed)
        assert post("/v1/load_lora_adapter", **adapter).is_success
        assert [complete_greedily(server, PROMPT, model="odd")[1] for _ in "ab"] == [0, 64]
    assert post("/update_weights_from_disk", model_path=str(checkpoints[1])).is_success
    assert [complete_greedily(server, PROMPT, model="odd")[1] for _ in "ab"] == [0, 64]
    assert post("/v1/unload_lora_adapter", lora_name="odd").is_success
    assert server.chat(model="odd").status_code == 404


def test_the_routes_are_off_without_the_flag(sim):
    response = sim.http.post("/v1/unload_lora_adapter", json={"lora_name": "odd"})
    assert "start dyn with --dyn-admin-key" in response.json()["error"]["message"]


def test_a_reload_can_put_another_tokenizer_under_the_same_name(model, tmp_path):
    def write_config(directory):
        settings = {"model": str(directory), "backend": "sim", "served-model-name": "red"}
        config.write_text(json.dumps(settings))

    def tokenize():
        return server.http.post("/tokenize", json={"prompt": "<odd>"}).json()["tokens"]

    config = tmp_path / "dyn.yaml"
    write_config(model)
    with Server("--config", config) as server, ThreadPoolExecutor() as threads:
        fields = {"max_tokens": 300, "ignore_eos": True}
        expected = server.ready().chat(**fields).json()["choices"][0]["message"]["content"]
        assert len(tokenize()) > 1
        write_config(copy_model_with_tokens(tmp_path / "other", ["<odd>"]))
        with server.stream(**fields) as events:
            reloading = threads.submit(server.command, "reload")
            assert join_text(events) == expected
        while not reloading.done():
            assert server.chat(max_tokens=2).is_success
        assert reloading.result().returncode == 0, reloading.result().stderr
        assert len(tokenize()) == 1


def test_all_choices_have_one_version_and_a_stop_ends_an_update(checkpoints):
    flags = ("--backend", "sim", "--dyn-workers", 3, "--dyn-drain-timeout", 60)
    with Server(checkpoints[0], *flags) as server, ThreadPoolExecutor() as threads:
        slow = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        on_second = slow | {"dyn": {"worker": server.ready().workers()[1]["id"]}}
        with server.unread_request("/v1/completions", **on_second):
            wait_until(lambda: server.total("active_requests"))
            update = threads.submit(server.command, "update-weights", checkpoints[1])
            wait_until(lambda: server.states() == ["ready", "draining", "ready"])
            for _ in range(8):
                choices = server.complete(["a"] * 6, max_tokens=4).json()["choices"]
                assert len({choice["text"] for choice in choices}) == 1
            server.process.terminate()
            assert update.result().returncode == 1
        assert server.exit_status() == 0


def test_an_update_lets_other_models_load_and_lasts_through_a_new_range(checkpoints, tmp_path):
    def write_config(workers):
        pools = [{"served-model-name": name} for name in ("red", "blue")]
        config.write_text(json.dumps({"backend": "sim", "dyn-workers": workers, "pools": pools}))

    config = tmp_path / "dyn.yaml"
    write_config("0..1")
    with Server(checkpoints[0], "--config", config) as server, ThreadPoolExecutor() as threads:
        with server.ready().stream(model="red", max_tokens=980, ignore_eos=True, after=2):
            command = ("update-weights", checkpoints[1], "--model", "red", "--version", "v1")
            update = threads.submit(server.command, *command)
            wait_until(lambda: update.done() or server.states() == ["draining"])
            assert server.chat(model="blue", max_tokens=1).is_success
        assert update.result().returncode == 0
        write_config("0..2")
        assert server.command("reload").returncode == 0
        assert server.command("unload", "--model", "red").returncode == 0
        assert server.chat(model="red", max_tokens=1).headers["x-dyn-weight-version"] == "v1"


def test_a_rejected_adapter_leaves_no_trace_in_a_pool_without_workers(checkpoints, tmp_path):
    pools = [{"name": "on"}, {"name": "off", "dyn-workers": "0..1"}]
    (config := tmp_path / "dyn.yaml").write_text(json.dumps({"backend": "picky", "pools": pools}))
    adapter = make_adapter(tmp_path / "adapter", checkpoints[0])
    env = install_plugins(tmp_path, picky="PICKY")
    with Server(checkpoints[0], "--config", config, env=env) as server:
        assert "takes no adapter" in server.ready().command("load-lora", "odd", adapter).stderr
        assert server.command("scale", 1, "--pool", "off").returncode == 0
        assert server.states() == ["ready"] * 2
        assert "odd is unloaded" not in server.log


def test_the_fingerprint_changes_with_the_weights(checkpoints):
    with Server(checkpoints[0], "--backend", "sim", "--fingerprint-mode", "hash") as server:
        before = server.ready().chat(max_tokens=1).json()["system_fingerprint"]
        assert server.command("update-weights", checkpoints[1]).returncode == 0
        assert server.chat(max_tokens=1).json()["system_fingerprint"] != before


def test_an_adapter_that_is_loaded_during_sleep_serves_the_next_request(checkpoints, tmp_path):
    flags = ("--backend", "sim", "--dyn-workers", "0..1", "--wake-s", 0.3, "--dyn-idle-timeout", 1)
    with Server(checkpoints[0], *flags) as server:
        assert server.ready().chat(max_tokens=1).is_success
        wait_until(lambda: not server.workers())
        adapter = make_adapter(tmp_path, checkpoints[0])
        assert server.command("load-lora", "odd", adapter).returncode == 0
        assert server.chat(model="odd", max_tokens=1).headers["x-dyn-worker"] == "worker-0"


def test_changes_follow_a_model_through_a_reload_that_changes_its_names(checkpoints, tmp_path):
    def write_config(*names):
        config.write_text(json.dumps({"backend": "sim", "served-model-name": names}))

    config, adapter = tmp_path / "dyn.yaml", make_adapter(tmp_path / "adapter", checkpoints[0])
    write_config("red")
    with Server(checkpoints[0], "--config", config) as server:
        server.ready().command("update-weights", checkpoints[1], "--version", "v1")
        server.command("load-lora", "odd", adapter)
        write_config("red", "odd")
        assert "dyn unload-lora odd" in server.command("reload").stderr
        write_config("blue", "red")
        assert server.command("reload").returncode == 0
        assert server.chat(model="odd", max_tokens=1).headers["x-dyn-weight-version"] == "v1"
        write_config("green")
        assert server.command("reload").returncode == 0
        assert "the reload drops the weights" in server.log
        assert "x-dyn-weight-version" not in server.chat(max_tokens=1).headers
