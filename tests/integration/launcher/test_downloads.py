"""Downloads from a stand-in for the Hugging Face Hub."""

import json
from contextlib import contextmanager

import pytest
from safetensors.torch import load, save

from dyn_cli.core.backend import HUGGING_FACE_WEIGHTS
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.models.source import ModelSource
from tests.support.gguf_models import convert_to_gguf
from tests.support.hub import run_hub
from tests.support.launcher import open_context, run_preflight
from tests.support.server import Server, is_running, run_dyn, wait_until
from tests.support.tiny_models import make_tiny_model
from tests.support.trtllm import TRTLLM_ENV

pytestmark = pytest.mark.slow

UNWANTED = {"pytorch_model.bin": b"a second copy", "onnx/config.json": b"{}"}
SHARDS = ["model-00001-of-00001.safetensors", "mtp.safetensors", "experts/0.safetensors"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    make_tiny_model(directory, vocab_size=49152)
    return {path.name: path.read_bytes() for path in directory.iterdir()} | UNWANTED


@contextmanager
def serve_files(files, cache_dir):
    """Yield a hub, whose `env` makes dyn download from it into an empty cache."""
    with run_hub(files) as hub:
        hub.env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": cache_dir,
            "HF_HUB_CACHE": None,
            "HF_HUB_OFFLINE": None,
            "HF_TOKEN": None,
        }
        yield hub


@pytest.fixture
def hub(files, tmp_path):
    with serve_files(files, tmp_path) as hub:
        yield hub


def shard_weights(files):
    """Return the repository with its weights spread over `SHARDS`, and a copy in another format."""
    files = dict(files)
    tensors = load(files.pop("model.safetensors"))
    weight_map = {name: SHARDS[n % 3] for n, name in enumerate(tensors)}
    index = {"metadata": {}, "weight_map": weight_map}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    files["consolidated.safetensors"] = b"a second copy"
    for shard in SHARDS:
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}
        files[shard] = save(part, {"format": "pt"})
    return files


class TestTwoWorkersOfAShardedModel:
    @pytest.fixture(scope="class")
    @staticmethod
    def launch(files, tmp_path_factory):
        """The hub and the server's log, after the downloaded model has served a request."""
        flags = ("--dyn-workers", 2, "--hf-token", "hf_secret")
        with (
            serve_files(shard_weights(files), tmp_path_factory.mktemp("cache")) as hub,
            Server("org/model", *flags, env=hub.env) as server,
        ):
            assert server.ready().chat(max_tokens=1).status_code == 200
            return hub, server.log

    def test_each_file_of_one_set_of_weights_is_downloaded_once(self, launch):
        hub, _ = launch
        wanted = hub.files.keys() - UNWANTED.keys() - {"consolidated.safetensors"}
        assert wanted > set(SHARDS)
        assert hub.downloads == dict.fromkeys(wanted, 1)

    def test_the_log_shows_the_backend_and_the_download(self, launch):
        _, log = launch
        assert "Using the transformers backend, because" in log
        assert "[model] downloading" in log

    def test_the_token_reaches_the_hub_but_not_the_log(self, launch):
        hub, log = launch
        assert hub.tokens == {"Bearer hf_secret"}
        assert "hf_secret" not in log


async def test_a_model_without_an_index_costs_one_copy_of_its_weights(hub):
    async with open_context("org/model", env=hub.env) as context:
        source = ModelSource(context.settings.pools[0], context.processes)
        await source.fetch_weights(await source.fetch_card(context.run_dir), HUGGING_FACE_WEIGHTS)
    assert hub.downloads == dict.fromkeys(hub.files.keys() - UNWANTED.keys(), 1)


async def test_sim_needs_no_weights_and_can_start_again_while_the_hub_is_down(hub):
    with Server("org/model", "--backend", "sim", env=hub.env) as server:
        assert server.ready().health() == 200
    assert "model.safetensors" not in hub.downloads
    hub.shutdown()
    hub.server_close()
    assert await run_preflight("org/model", "--backend", "sim", env=hub.env)


@pytest.mark.parametrize(
    ("backend", "package", "version", "message"),
    [
        ("vllm", "vllm", "0.33.0", "does not work with vllm 0.33.0"),
        ("sglang", "sglang", "0.5.22.post1", "It supports versions 0.5.23 to 1.0"),
        ("trtllm", "tensorrt_llm", "1.1.0", "'tensorrt-llm>=1.2"),
    ],
)
async def test_an_engine_release_that_is_known_to_fail_costs_no_download(
    hub, tmp_path, monkeypatch, backend, package, version, message
):
    (tmp_path / f"{package}.py").touch()
    info = tmp_path / f"{package}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ConfigError) as error:
        await run_preflight("org/model", "--backend", backend, env=hub.env)
    assert message in str(error.value)
    assert not hub.downloads


def test_a_kind_of_model_that_the_backend_lacks_costs_no_download_of_weights(hub):
    config = json.loads(hub.files["config.json"])
    config["architectures"] = ["XLMRobertaForSequenceClassification"]
    tokenizer_config = json.loads(hub.files["tokenizer_config.json"]) | {"chat_template": None}
    changed = {"config.json": config, "tokenizer_config.json": tokenizer_config}
    hub.files = hub.files | {name: json.dumps(value).encode() for name, value in changed.items()}
    env = hub.env | TRTLLM_ENV
    result = run_dyn("serve", "org/model", "--backend", "trtllm", "--port", 0, env=env)
    assert result.returncode == 2
    assert "is `classify`, which the trtllm backend does not" in result.stderr.splitlines()[-1]
    assert "model.safetensors" not in hub.downloads


def test_a_bad_engine_flag_costs_no_download_of_weights(hub):
    result = run_dyn("serve", "org/model", "--port", 0, "--dtype", "int3", env=hub.env)
    assert result.returncode == 2
    assert "model.safetensors" not in hub.downloads


class TestARepositoryOfGgufFiles:
    @pytest.fixture(scope="class")
    @staticmethod
    def files(tmp_path_factory):
        directory = tmp_path_factory.mktemp("gguf")
        make_tiny_model(directory, vocab_size=300)
        convert_to_gguf(directory, directory / "m-Q8_0.gguf", "Q8_0", split_max_tensors=12)
        parts = {f"Q8_0/{path.name}": path.read_bytes() for path in directory.glob("*.gguf")}
        return parts | {"m-Q4_K_M.gguf": b"another quantization"}

    async def test_one_quantization_is_downloaded_served_and_found_again_offline(self, hub):
        with Server("org/model:q8_0", env=hub.env) as server:
            assert server.ready().chat(model="org/model:q8_0", max_tokens=1).status_code == 200
        assert hub.downloads == {f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf": 1 for n in (1, 2)}
        (pool,) = await run_preflight("hf.co/org/model:Q8_0", env=hub.env | {"HF_HUB_OFFLINE": 1})
        assert (pool.plan.backend.name, pool.card.gguf.quantization) == ("llamacpp", "Q8_0")

    @pytest.mark.parametrize(
        ("args", "message"),
        [
            (["org/model"], "Choose one of Q4_K_M, Q8_0, and write it as org/model:Q4_K_M."),
            (["org/model:Q5_0"], "has no GGUF file for Q5_0. Choose one of Q4_K_M, Q8_0"),
            (["org/model:Q8_0", "--backend", "transformers"], "Pass --backend llamacpp"),
            (["org/model:Q8_0", "--n-gpu-layers", 9], "runs on the CPU only"),
            (["org/model:Q8_0", "--threads", 0], "--threads"),
        ],
    )
    async def test_a_mistake_costs_no_download(self, hub, args, message):
        with pytest.raises(ConfigError) as error:
            await run_preflight(*args, env=hub.env)
        assert message in str(error.value)
        assert not hub.downloads


def test_ctrl_c_ends_a_download(hub):
    hub.weights_unblocked.clear()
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
        (["org/model:Q4_K_M"], {}, "has no GGUF files. Remove `:Q4_K_M`"),
        (["./model.Q4.GGUF"], {}, "model.Q4.GGUF cannot be read: No such file"),
        (["a/b/c"], {}, "neither a directory nor a model name"),
        (["llama3:8b"], {}, "looks like a model of Ollama's library"),
    ],
)
async def test_an_unavailable_model_is_reported_with_a_fix(hub, args, env, message):
    with pytest.raises(ConfigError) as error:
        await run_preflight(*args, "--backend", "sim", env=hub.env | env)
    assert message in str(error.value)
