"""Mistakes that the launcher finds before it downloads weights or starts a worker."""

import json
import venv

import pytest

from dyn_cli.core.errors import ConfigError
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
