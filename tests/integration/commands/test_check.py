"""`dyn check`, against processors that share no code with dyn's."""

import json

import pytest

from dyn_cli.commands.diagnostics.check import check
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from tests.support.chats import TOOL_TEMPLATE
from tests.support.models import copy_model
from tests.support.reference_backend import install_reference_backends
from tests.support.server import run_dyn


@pytest.fixture
def run_check(model, tmp_path):
    env = install_reference_backends(tmp_path)
    return lambda *args: run_dyn("check", model, "--chat-template", TOOL_TEMPLATE, *args, env=env)


@pytest.mark.slow
def test_dyn_agrees_with_transformers_and_an_independent_parser(run_check):
    result = run_check("--backend", "reference", "--json")
    report = json.loads(result.stdout)
    assert [case for case in report["cases"] if not case["same"]] == []
    assert (result.returncode, report["same"]) == (0, True)
    engine = {case["name"]: case["engine"] for case in report["cases"]}
    assert engine["tool call"]["tool_calls"] == ['get_weather({"city": "Oslo", "days": 2})']
    assert engine["tool call"]["reasoning"] == "Hm."
    assert "<tool_call>" in engine["tool result"]["text"]


@pytest.mark.slow
def test_a_parser_that_changes_an_argument_is_reported(run_check):
    result = run_check("--backend", "lossy")
    assert result.returncode == 1
    lines = result.stdout.splitlines()
    assert [line for line in lines if line.startswith("DIFFERS")] == [
        "DIFFERS  postprocessor: string of digits"
    ]
    assert r'    -tool_calls: ["get_weather({\"city\": \"007\", \"days\": 2})"]' in lines
    assert r'    +tool_calls: ["get_weather({\"city\": 7, \"days\": 2})"]' in lines
    assert lines[-1].endswith("serve with --dyn-backend-postprocessor.")


@pytest.mark.slow
def test_a_tokenizer_config_that_contradicts_tokenizer_json_is_reported(tmp_path):
    directory = copy_model(
        tmp_path, tokenizer_config={"additional_special_tokens": ["AI assistant"]}
    )
    result = run_dyn("check", directory, "--backend", "sim")
    assert result.returncode == 1
    assert "same     preprocessor: plain text" in result.stdout
    assert "DIFFERS  preprocessor: one turn\n     The text is the same" in result.stdout
    assert "serve with --dyn-backend-preprocessor." in result.stdout


def test_a_serving_flag_is_rejected(model):
    settings = resolve_settings([str(model), "--backend", "sim", "--dyn-workers", "2"], {})
    with pytest.raises(ConfigError, match="--dyn-workers has no meaning for dyn check"):
        check(settings, {})
