"""A `response_template` gives the same results in dyn as in transformers."""

import pytest
import transformers
from msgspec.structs import replace

from dyn_cli.processing.model_support import inspect_model_support
from tests.support.chats import CLOCK, WEATHER, calls_of
from tests.support.models import copy_model, read_card
from tests.support.parsing import ParserHarness

FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
CALLS_AND_TEXTS = {
    "json object": (
        {
            "open_pattern": r"\s*<act>",
            "close": "</act>",
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        '<act>{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}</act>',
    ),
    "json list": (
        {
            "open": "<acts>",
            "close": "</acts>",
            "content": "json",
            "repeats": False,
            "transform_each": True,
            "transform": {
                "type": "function",
                "function": {"name": "{tool}", "arguments": "{args}"},
            },
        },
        '<acts>[{"tool": "get_weather", "args": {"city": "Oslo", "days": 2}}]</acts>',
    ),
    "tags": (
        {
            "open_pattern": r"<act>\s*<f=(?P<name>[^>\n]+)>",
            "close_pattern": r"</f>\s*</act>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<p=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</p>"},
            "transform": FUNCTION,
        },
        "<act>\n<f=get_weather>\n<p=city>\nOslo\n</p>\n<p=days>\n2\n</p>\n</f>\n</act>",
    ),
    "own quotes": (
        {
            "open_pattern": r"<\|act>call:(?P<name>\w+)",
            "close": "<act|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            "transform": FUNCTION,
        },
        "<|act>call:get_weather{city:<q>Oslo<q>,days:2}<act|>",
    ),
    "python": (
        {
            "open": "<py>",
            "close": "</py>",
            "content": "python-call-list",
            "repeats": False,
            "transform_each": True,
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": "{arguments}"},
            },
        },
        "<py>[get_weather(city='Oslo', days=2)]</py>",
    ),
}


def declare(folder, calls):
    fields = {
        "reasoning_content": {"open": "<plan>", "close": "</plan>"},
        "tool_calls": {"repeats": True, **calls},
        "content": {"close": "<|im_end|>"},
    }
    declaration = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    return copy_model(folder, tokenizer_config={"response_template": declaration})


@pytest.mark.parametrize(("calls", "text"), CALLS_AND_TEXTS.values(), ids=CALLS_AND_TEXTS)
def test_dyn_reads_a_reply_as_transformers_does(tmp_path, calls, text):
    card, text = read_card(declare(tmp_path, calls)), f"<plan>Hm.</plan>Wait.{text}"
    detected = inspect_model_support(card).format
    card = replace(card, output_format=detected.markup)
    output = ParserHarness(card, detected.tool_parser, detected.reasoning_parser).parse(text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = tokenizer.parse_response(
        text, prefix="<|im_start|>assistant\n", tools=[WEATHER, CLOCK]
    )
    (function,) = (call["function"] for call in expected["tool_calls"])
    assert (output.reasoning, output.content) == (
        expected["reasoning_content"],
        expected["content"],
    )
    assert calls_of(output) == [(function["name"], function["arguments"])]
    assert function["arguments"] == {"city": "Oslo", "days": 2}


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ({"open_pattern": r"<a.+>(?P<name>\w+)", "content": "json"}, "cannot convert '.'"),
        ({"open": "<act>", "content": "xml-inline"}, "no group called name"),
        ({"open": 7}, "Expected `str | array`"),
    ],
)
def test_a_declaration_that_cannot_be_converted_is_reported(tmp_path, calls, cause):
    support = inspect_model_support(read_card(declare(tmp_path, calls)))
    assert cause in support.declaration_problem
    assert support.format.tool_parser is None
