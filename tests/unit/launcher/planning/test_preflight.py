"""Mistakes that the launcher finds before it downloads weights or starts a worker."""

import json
import venv

import pytest

from dyn_cli.core.errors import ConfigError
from tests.support.gguf_models import build_vocabulary, write_metadata
from tests.support.launcher import run_preflight
from tests.support.models import copy_model, model_without_tokenizer_json


async def get_error_message(*args, **options):
    with pytest.raises(ConfigError) as error:
        await run_preflight(*args, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--dyn-python", "/no/python"], "neither an interpreter nor a virtual environment"),
        (["--dyn-python", "/bin/false"], "does not run as Python"),
        (["--chat-template", "missing.jinja"], "cannot read missing.jinja"),
        (["--tool-call-parser", "hermez"], "Did you mean hermes?"),
        (["--tool-call-parser", "openai"], "needs --reasoning-parser gpt-oss"),
        (["--tool-parser-plugin", "mine.py"], "Pass --backend vllm"),
        (["--hf-chat-template-name", "rag"], "Its templates are: default"),
        (["--revision", "v2"], "is a local directory, so it has no revision"),
    ],
)
async def test_a_bad_flag_is_rejected(model, args, message):
    assert message in await get_error_message(model, "--backend", "sim", *args)


async def test_a_missing_engine_is_reported_with_its_install_command(model, tmp_path):
    venv.create(tmp_path)
    python = tmp_path / "bin/python"
    message = await get_error_message(model, "--backend", "vllm", "--dyn-python", tmp_path)
    assert f"`uv pip install --python {python} vllm pyzmq msgspec tokenizers`" in message


async def test_too_few_gpus_are_reported(model):
    args = ("--backend", "sim", "-tp", 1, "--dyn-workers", 3)
    message = await get_error_message(model, *args, env={"CUDA_VISIBLE_DEVICES": "4,5"})
    assert "3 needed (3 x 1 per worker), 2 visible" in message


async def test_a_directory_without_a_model_is_rejected(tmp_path):
    assert "has no config.json" in await get_error_message(tmp_path, "--backend", "sim")
    assert "is not a directory" in await get_error_message(tmp_path / "missing", "--backend", "sim")


@pytest.mark.parametrize("processor", ["preprocessor", "postprocessor"])
async def test_falling_back_on_the_engines_processor_can_be_forbidden(tmp_path, processor):
    directory = model_without_tokenizer_json(tmp_path)
    message = await get_error_message(directory, "--backend=sim", f"--no-dyn-backend-{processor}")
    assert f"built-in {processor} cannot be used: the model has no tokenizer.json" in message


async def test_one_served_name_cannot_have_two_tokenizers(model, tmp_path):
    other = copy_model(tmp_path / "other", tokenizer={"normalizer": {"type": "Lowercase"}})
    pools = [{"model": str(model)}, {"model": str(other)}]
    config = tmp_path / "dyn.yaml"
    config.write_text(json.dumps({"backend": "sim", "served-model-name": "red", "pools": pools}))
    assert "their tokenizers differ" in await get_error_message("--config", config)


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "m.gguf"
    return write_metadata(path, build_vocabulary(300, eos_token_id=2))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--revision", "v2"], "is a local file, so it has no revision"),
        (["--tokenizer-revision", "v2"], "--tokenizer-revision needs --tokenizer"),
        (["--tokenizer", "other.gguf"], "other.gguf is a GGUF model, which can only be MODEL"),
        (["--ctx-size", 512], "--max-model-len"),
        (["--max-num-seqs", 128], "runs at most 127 sequences"),
        (["--kv-cache-dtype", "q8_0", "--flash-attn", "off"], "needs flash attention"),
    ],
)
async def test_a_flag_that_does_not_fit_a_gguf_model_is_rejected(gguf_file, args, message):
    assert message in await get_error_message(gguf_file, *args)


async def test_llamacpp_needs_the_path_of_a_gguf_file(model, gguf_file):
    assert "loads only GGUF models" in await get_error_message(model, "--backend", "llamacpp")
    assert f"Pass one of them, such as {gguf_file}." in await get_error_message(gguf_file.parent)


async def test_a_gguf_model_can_take_its_tokenizer_and_template_from_elsewhere(model, tmp_path):
    path = write_metadata(tmp_path / "m.gguf", build_vocabulary(pre="unknown", eos_token_id=2))
    (pool,) = await run_preflight(path, "--tokenizer", model)
    assert (pool.card.gguf.path, pool.card.tokenizer_dir) == (str(path), str(model))
    assert "SmolLM" in pool.card.chat_templates["default"]
