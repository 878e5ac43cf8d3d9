"""Derived formats beside the engines' own parsers. No engine serves here."""

import msgspec
import pytest
from msgspec.structs import replace

from tests.support.engines import SGLANG, VLLM
from tests.support.models import copy_model_with_tokens, read_card
from tests.support.output_formats import get_reader

pytestmark = [pytest.mark.engine, pytest.mark.parametrize("engine", [VLLM, SGLANG], ids=str)]

KIMI_TOKENS = [
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"),
    *("<|tool_call_argument_begin|>", "<|tool_call_end|>", "<think>", "</think>"),
]
KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0"
    '<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|><|tool_calls_section_end|>'
)


def test_each_parser_may_be_the_engines_or_derived(engine, tmp_path):
    folder = copy_model_with_tokens(tmp_path, KIMI_TOKENS)
    card = replace(
        read_card(folder), output_format=get_reader("Kimi-K2-Thinking").card.output_format
    )
    parsers = [
        ("kimi_k2", "qwen3"),
        ("kimi_k2", "derived"),
        ("derived", "qwen3"),
        ("derived", "derived"),
        ("qwen4", "qwen3"),
    ]
    cards = [replace(card, tool_parser=tools, reasoning_parser=think) for tools, think in parsers]
    *agreeing, other = engine.call(
        "parse_with_each_card", msgspec.to_builtins(cards), f"<think>Hm.</think>Wait.{KIMI_CALL}"
    )
    # The last value says that strict calls can be enforced in the template's markup.
    assert agreeing == [["Hm.", "Wait.", [["get_weather", {"city": "Oslo"}]], True]] * 4
    assert other[2:] == [[], False]
