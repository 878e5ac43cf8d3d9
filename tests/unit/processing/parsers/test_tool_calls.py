"""Parsing tool calls, in every format that dyn knows."""

import pytest
from tokenizers import Tokenizer

from dyn_cli.processing.parsers.formats import TOOL_FORMATS, get_tool_format
from dyn_cli.processing.parsers.writing import write_example
from tests.support.chats import calls_of, hermes, tool
from tests.support.models import copy_model, read_card
from tests.support.parsing import (
    ONE_CALL,
    TIME_CALL,
    TWO_CALLS,
    WEATHER_CALL,
    ParserHarness,
    get_harness,
    summarize,
)

TOOL_NAMES = [tool_format.names[0] for tool_format in TOOL_FORMATS]
every_format = pytest.mark.parametrize("name", TOOL_NAMES)


@every_format
def test_a_single_call_is_parsed(name):
    parsed = get_harness(name).parse(ONE_CALL[name])
    assert summarize(parsed) == ("", "", [WEATHER_CALL], "tool_calls")


@every_format
def test_the_example_that_users_see_is_what_the_model_writes(name):
    assert write_example(get_tool_format(name).variants[0]) == ONE_CALL[name]


@every_format
def test_text_and_two_calls_are_parsed_even_without_arguments(name):
    parsed = get_harness(name).parse("Let me look." + TWO_CALLS[name])
    assert summarize(parsed) == ("", "Let me look.", [TIME_CALL, WEATHER_CALL], "tool_calls")
    assert [call.index for call in parsed.tool_calls] == [0, 1]
    assert parsed.tool_calls[0].arguments == "{}"


@every_format
@pytest.mark.parametrize(
    "text", [" a < b, [x] {y}\n", '{"name": "Ann", "parameters": {}}', "[print(a=1)]", "<tool"]
)
def test_ordinary_text_is_unchanged(name, text):
    assert summarize(get_harness(name).parse(text)) == ("", text, [], "stop")


@pytest.mark.parametrize("name", [name for name in TOOL_NAMES if name != "openai"])
def test_without_tools_nothing_is_a_call(name):
    text = ONE_CALL[name]
    assert summarize(get_harness(name).parse(text, tools=())) == ("", text, [], "stop")


@every_format
def test_a_long_argument_streams_as_it_comes(name):
    text = ONE_CALL[name].replace("Oslo", "word " * 50)
    assert sum(bool(delta.tool_calls) for delta in get_harness(name).stream(text)) > 50


@every_format
def test_a_call_cut_by_the_limit_ends_with_length(name):
    text = ONE_CALL[name]
    parsed = get_harness(name).parse(text[: text.index("days")], finish="length")
    assert (parsed.finish, parsed.content) == ("length", "")
    assert parsed.tool_calls[0].arguments.startswith('{"city": "Oslo"')


@every_format
def test_a_call_that_the_model_abandons_comes_back_as_content(name):
    text = ONE_CALL[name].partition("slo")[0]
    parsed = get_harness(name).parse(text)
    assert (parsed.content, parsed.finish) == (text, "stop")


def test_output_with_one_malformed_call_does_not_finish_with_tool_calls():
    broken = '<tool_call>{"name": "get_weather", "arguments": {"city": Oslo}}</tool_call>'
    parsed = get_harness("hermes").parse(hermes("get_time") + broken)
    assert (parsed.content, parsed.finish) == (broken, "stop")


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>no JSON</tool_call> Sorry.",
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": 7}</tool_call>',
        '<tool_call>{"name": "get_time", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "get_time", "args": {"zone": "CET"}}</tool_call>',
        "Use <tool_call> tags.",
        "<tool_call>" + "[" * 5000,
    ],
    ids=lambda text: text[:48],
)
def test_malformed_markup_is_content(text):
    assert summarize(get_harness("hermes").parse(text)) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"a": 1}, "name": "f"}', {"a": 1}),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "f", "arguments": null}', {}),
        ('{"name": "f"}', {}),
        ('{"name": "f", "arguments": {"a": "x\ny"}, "id": "7"}', {"a": "x\ny"}),
        ('{"name": "f", "arguments": {"a": "}</tool_call>"}}', {"a": "}</tool_call>"}),
    ],
)
def test_common_variations_of_a_json_call_are_accepted(body, arguments):
    parsed = get_harness("hermes").parse(f"<tool_call>{body}</tool_call>")
    assert summarize(parsed) == ("", "", [("f", arguments)], "tool_calls")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  pass\n", "  pass\n"),
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, '{"a": 1}', {"a": 1}),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/v"}, "[1]", [1]),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, "{'a': None}", {"a": None}),
    ],
)
@pytest.mark.parametrize(
    ("name", "markup"),
    [
        ("qwen3_coder", "<function=f>\n<parameter=v>\n{}\n</parameter>\n</function>"),
        ("glm45", "f\n<arg_key>v</arg_key>\n<arg_value>{}</arg_value>"),
    ],
    ids=["qwen3_coder", "glm45"],
)
def test_tagged_values_keep_their_whitespace_and_are_typed_by_the_schema(
    name, markup, schema, text, value
):
    output = f"<tool_call>{markup.format(text)}\n</tool_call>"
    assert calls_of(get_harness(name).parse(output, tools=[tool("f", v=schema)])) == [
        ("f", {"v": value})
    ]


def test_text_after_a_complete_call_is_kept():
    parsed = get_harness("hermes").parse(
        '<tool_call>{"name": "get_time", "arguments": {}, "oh" well'
    )
    assert summarize(parsed) == ("", ', "oh" well', [TIME_CALL], "tool_calls")


def test_a_value_that_the_model_leaves_unclosed_ends_at_the_next_tag():
    text = ONE_CALL["qwen3_coder"].replace("</parameter>\n", "")
    assert summarize(get_harness("qwen3_coder").parse(text)) == (
        "",
        "",
        [WEATHER_CALL],
        "tool_calls",
    )


def test_python_literals_become_json():
    text = "[get_time(a=None, b=[1, (2.5, -3)], c={'k': true}, d='it\\'s, (ok)\\n')]"
    arguments = {"a": None, "b": [1, [2.5, -3]], "c": {"k": True}, "d": "it's, (ok)\n"}
    assert calls_of(get_harness("pythonic").parse(text)) == [("get_time", arguments)]


def test_python_is_never_evaluated():
    text = "[get_time(a=len('abc'))]"
    assert summarize(get_harness("pythonic").parse(text)) == ("", text, [], "stop")


def test_special_tokens_are_skipped_unless_they_are_markers(tmp_path):
    file = str(copy_model(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"])
    tokenizer.save(file)
    harness = ParserHarness(read_card(tmp_path), "mistral", "mistral")
    parsed = harness.parse("[THINK]Hm.[/THINK]<|im_start|>[TOOL_CALLS]get_time[ARGS]{}")
    assert summarize(parsed) == ("Hm.", "", [TIME_CALL], "tool_calls")
