import json

import pytest

from tests.support.chats import TOOL_TEMPLATE
from tests.support.models import copy_model
from tests.support.server import run_dyn


@pytest.mark.slow
def test_a_model_on_which_both_agree(model):
    result = run_dyn("check", model, "--backend", "sim", "--chat-template", TOOL_TEMPLATE, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["same"]) == (0, True)
    cases = {case["name"]: case for case in report["cases"]}
    assert cases["tool call"]["engine"]["tool_calls"] == [
        'get_weather({"city": "Oslo", "days": 2})'
    ]
    assert "<tool_call>" in cases["tool result"]["engine"]["text"]


@pytest.mark.slow
def test_a_tokenizer_config_that_contradicts_tokenizer_json_is_a_difference(tmp_path):
    folder = copy_model(tmp_path, tokenizer_config={"additional_special_tokens": ["weather in"]})
    result = run_dyn("check", folder, "--backend", "sim")
    assert result.returncode == 1
    assert "same     preprocessor: plain text" in result.stdout
    assert "DIFFERS  preprocessor: one turn\n     The text is the same" in result.stdout
    assert "serve with --dyn-backend-preprocessor." in result.stdout


def test_a_flag_for_serving_is_refused(model):
    result = run_dyn("check", model, "--backend", "sim", "--dyn-workers", 2)
    assert (result.returncode, "has no meaning for dyn check" in result.stderr) == (2, True)
