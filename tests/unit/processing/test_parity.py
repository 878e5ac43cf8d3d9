"""The cases of `dyn check` must be valid output for the model, or they would compare nothing."""

import pytest
from msgspec.structs import replace

from dyn_cli.api import default_postprocessor, default_preprocessor
from dyn_cli.processing.parity import build_output_cases, build_prompt_cases, run_parity_case
from tests.support.chats import TOOL_TEMPLATE


def run_all_cases(card):
    preprocessor, postprocessor = default_preprocessor(card), default_postprocessor(card)
    cases = [*build_prompt_cases(card), *build_output_cases(card, preprocessor)]
    return {case.name: run_parity_case(case, preprocessor, postprocessor) for case in cases}


@pytest.mark.parametrize(
    ("tool_parser", "reasoning_parser", "prompt_end", "reasoning"),
    [
        ("hermes", None, "", ""),
        ("qwen3_coder", "qwen3", "", "Hm."),
        ("hermes", "qwen3", "<think>", "Hm."),
        ("hermes", "qwen3", "<think></think>", ""),
        ("openai", "gpt_oss", "", "Hm."),
    ],
)
def test_the_cases_fit_the_models_formats(
    card, tool_parser, reasoning_parser, prompt_end, reasoning
):
    outcomes = run_all_cases(
        replace(
            card,
            chat_templates={"default": TOOL_TEMPLATE + prompt_end},
            tool_parser=tool_parser,
            reasoning_parser=reasoning_parser,
        )
    )
    assert "Snow." in outcomes["tool result"]["text"]
    assert outcomes["chat answer"]["content"] == "It is cold."
    assert outcomes["string of digits"] == {
        "reasoning": reasoning,
        "content": "",
        "tool_calls": ['get_weather({"city": "007", "days": 2})'],
        "finish_reason": "tool_calls",
    }


def test_a_model_without_a_chat_template_gets_only_completion_cases(card):
    outcomes = run_all_cases(replace(card, chat_templates={}))
    assert list(outcomes) == ["plain text", "awkward text", "split characters", "stop string"]
