import json

import pytest
from safetensors.torch import load, save

from tests.support.hub import running_hub
from tests.support.server import Server, is_running, run_dyn, wait_until
from tests.support.tiny_models import make_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_tiny_model(folder, vocab_size=49152)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files | {"pytorch_model.bin": b"a second copy", "onnx/config.json": b"{}"}


@pytest.fixture
def hub(files, tmp_path):
    with running_hub(files) as hub:
        hub.env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": tmp_path,
            "HF_HUB_CACHE": None,
            "HF_HUB_OFFLINE": None,
            "HF_TOKEN": None,
        }
        yield hub


def test_two_workers_cost_one_download_of_one_set_of_weights(hub):
    with Server("org/model", "--dyn-workers", 2, env=hub.env) as server:
        assert server.ready().chat(max_tokens=1).status_code == 200
        assert "Using the transformers backend, because" in server.log
        assert "[model] downloading" in server.log
    assert hub.downloads == dict.fromkeys(
        hub.files.keys() - {"pytorch_model.bin", "onnx/config.json"}, 1
    )


def test_sim_takes_no_weights_and_starts_again_while_the_hub_is_down(hub):
    for _online_then_not in range(2):
        with Server("org/model", "--backend", "sim", env=hub.env) as server:
            assert server.ready().health() == 200
        hub.shutdown()
        hub.server_close()
    assert "model.safetensors" not in hub.downloads


def test_files_that_the_index_names_are_downloaded_from_any_folder(hub):
    tensors = load(hub.files["model.safetensors"])
    shards = ["model-00001-of-00001.safetensors", "mtp.safetensors", "experts/0.safetensors"]
    index = {name: shards[n % 3] for n, name in enumerate(tensors)}
    hub.files = {name: data for name, data in hub.files.items() if name != "model.safetensors"}
    hub.files["model.safetensors.index.json"] = json.dumps(
        {"metadata": {}, "weight_map": index}
    ).encode()
    hub.files["consolidated.safetensors"] = b"a second copy"
    for shard in shards:
        own = {name: tensor for name, tensor in tensors.items() if index[name] == shard}
        hub.files[shard] = save(own, {"format": "pt"})
    with Server("org/model", "--hf-token", "hf_secret", env=hub.env) as server:
        assert server.ready().chat(max_tokens=1).status_code == 200
        assert "hf_secret" not in server.log
    assert {name for name in hub.downloads if name.endswith(".safetensors")} == set(shards)
    assert hub.tokens == {"Bearer hf_secret"}


@pytest.mark.parametrize(
    ("backend", "package", "version", "message"),
    [
        ("vllm", "vllm", "0.33.0", "does not work with vllm 0.33.0"),
        ("sglang", "sglang", "0.5.22.post1", "It supports versions 0.5.23 to 1.0"),
        ("trtllm", "tensorrt_llm", "1.1.0", "'tensorrt-llm>=1.2"),
    ],
)
def test_a_release_that_is_known_to_fail_costs_no_download(
    hub, tmp_path, backend, package, version, message
):
    (tmp_path / f"{package}.py").touch()
    (info := tmp_path / f"{package}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    env = hub.env | {"PYTHONPATH": tmp_path}
    result = run_dyn("serve", "org/model", "--backend", backend, "--port", 0, env=env)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert not hub.downloads


def test_a_reranker_is_rejected_before_its_weights_are_downloaded(hub):
    config = json.loads(hub.files["config.json"])
    config["architectures"] = ["XLMRobertaForSequenceClassification"]
    hub.files = hub.files | {"config.json": json.dumps(config).encode()}
    result = run_dyn("serve", "org/model", "--port", 0, env=hub.env)
    assert result.returncode == 2
    assert "is a classification or reranking model" in result.stderr.splitlines()[-1]
    assert "model.safetensors" not in hub.downloads


def test_a_bad_flag_costs_no_weights(hub):
    assert (
        run_dyn("serve", "org/model", "--port", 0, "--dtype", "int3", env=hub.env).returncode == 2
    )
    assert "model.safetensors" not in hub.downloads


def test_ctrl_c_ends_a_download(hub):
    hub.weights_may_flow.clear()
    with Server("org/model", env=hub.env) as server:
        wait_until(lambda: hub.downloads["model.safetensors"])
        processes = server.descendants()
        server.press_ctrl_c()
        assert server.exit_status() == 0
        assert not any(map(is_running, processes))


@pytest.mark.parametrize(
    ("args", "env", "message"),
    [
        (["org/missing"], {}, "Check the name; if it is private, set HF_TOKEN"),
        (["org/gated"], {}, "org/gated is gated. Accept its terms"),
        (["org/model", "--revision", "v9"], {}, "has no revision 'v9'"),
        (["org/model"], {"HF_HUB_OFFLINE": 1}, "HF_HUB_OFFLINE is set"),
        (["org/model:Q4_K_M"], {}, "does not load GGUF files yet"),
        (["./model.Q4.GGUF"], {}, "does not load GGUF files yet"),
        (["a/b/c"], {}, "neither a folder nor a model name"),
    ],
)
def test_a_model_that_cannot_be_had(hub, args, env, message):
    result = run_dyn("serve", *args, "--backend", "sim", "--port", 0, env=hub.env | env)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
