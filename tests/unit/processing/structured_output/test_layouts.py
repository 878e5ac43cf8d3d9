"""Whatever a layout's grammar allows, its parser can parse: in every format and both libraries."""

import json
from random import Random

import jsonschema
import pytest
from msgspec.structs import replace

from dyn_cli.core.errors import EngineError
from dyn_cli.core.grammar import (
    GRAMMAR_BACKENDS,
    ChoiceConstraint,
    RegexConstraint,
    StructuredOutputs,
    ToolCallConstraint,
)
from dyn_cli.core.output_format import OutputFormat
from dyn_cli.core.request import ChatContext, Delta, ToolCallDelta, join_deltas
from dyn_cli.processing.parsers.formats import TOOL_FORMATS, get_reasoning_format, get_tool_format
from dyn_cli.processing.parsers.reasoning import HarmonyFormat
from dyn_cli.processing.structured_output.constrained_output import ConstrainedOutputStream
from dyn_cli.processing.structured_output.layout import build_output_layout
from dyn_cli.processing.structured_output.rules import build_grammar_rule
from tests.support.chats import calls_of, hermes
from tests.support.grammars import CompiledGrammar, make_json_constraint
from tests.support.parsing import ONE_CALL, WEATHER_CALL, list_in_order

every_library = pytest.mark.parametrize("library", GRAMMAR_BACKENDS)
every_format = pytest.mark.parametrize(
    "tool_format", TOOL_FORMATS, ids=lambda tool_format: tool_format.names[0]
)


def make_closed_schema(*required, **properties):
    named = {"properties": properties, "required": list(required)}
    return {"type": "object", **named, "additionalProperties": False}


SCHEMAS = {
    "get_weather": make_closed_schema("city", city={"type": "string"}, days={"type": "integer"}),
    "get": make_closed_schema("unit", unit={"enum": ["C", "F"]}, note={"type": ["string", "null"]}),
}
CONTENT = make_closed_schema("a", a={"type": "string"})


def allow_calls(*, required=False, parallel=True, schemas=SCHEMAS):
    texts = {name: json.dumps(schema) for name, schema in schemas.items()}
    return ToolCallConstraint(schemas=texts, required=required, parallel=parallel)


class CodePointDetokenizer:
    """Treats each token id as a Unicode code point."""

    def push(self, token_ids, finish):
        return Delta(token_ids, "".join(map(chr, token_ids)), finish)


class LayoutHarness:
    """One output layout, with its compiled grammar and its parser."""

    def __init__(
        self, card, library, tools=None, reasoning=None, prompt="", markup=None, **constraints
    ):
        card = replace(card, tool_parser=tools, output_format=OutputFormat(calls=markup))
        structured = StructuredOutputs(param="p", **constraints)
        self.layout = build_output_layout(
            structured, card, ChatContext(), get_reasoning_format(reasoning), prompt
        )
        self.grammar = CompiledGrammar(library, build_grammar_rule(self.layout))

    def begin(self):
        return ConstrainedOutputStream(self.layout, CodePointDetokenizer())

    def parse(self, text, finish="stop"):
        """Parse `text` in one step, and check that streaming gives the same, in the same order."""
        ids = list(map(ord, text))
        at_once = self.begin().push_ordered(ids, finish)
        stream = self.begin()
        streamed = [delta for n in ids for delta in stream.push_ordered([n], None)]
        streamed += stream.push_ordered([], finish)
        assert list_in_order(streamed) == list_in_order(at_once)
        assert join_deltas(streamed) == join_deltas(at_once)
        return join_deltas(at_once)

    def parse_allowed(self, text):
        assert self.grammar.admits(text)
        return self.parse(text)


def build_harness(card, library, tool_format, **constraints):
    reasoning = "gpt_oss" if isinstance(tool_format, HarmonyFormat) else "qwen3"
    return LayoutHarness(card, library, tool_format.names[0], reasoning, **constraints)


@every_library
@every_format
@pytest.mark.parametrize("required", [False, True])
def test_the_grammar_allows_a_formats_usual_call(card, library, tool_format, required):
    harness = build_harness(card, library, tool_format, calls=allow_calls(required=required))
    text = ONE_CALL[tool_format.names[0]]
    output = harness.parse_allowed(text)
    assert (calls_of(output), output.content, output.finish) == ([WEATHER_CALL], "", "tool_calls")
    assert not harness.grammar.admits(text.replace("2", "two"))
    assert not harness.grammar.admits(text.replace("get_weather", "get_news"))
    for end in range(len(text)):  # The token limit may fall anywhere.
        assert harness.parse(text[:end], "length").finish == "length"


@every_library
@every_format
@pytest.mark.parametrize(
    "constraints",
    [
        {"calls": allow_calls(required=True)},
        {"calls": allow_calls()},
        {"calls": allow_calls(), "content": make_json_constraint(CONTENT)},
    ],
    ids=["required", "auto", "with content"],
)
def test_random_output_that_the_grammar_allows_parses_as_valid(
    card, library, tool_format, constraints
):
    harness, random = build_harness(card, library, tool_format, **constraints), Random(0)
    texts = {harness.grammar.walk(random, limit=400) for _ in range(16)} - {None}
    assert texts or harness.layout.calls.markup.arguments  # Random output rarely closes a tag.
    for output in map(harness.parse, texts):
        for function, arguments in calls_of(output):
            jsonschema.validate(arguments, SCHEMAS[function])
        assert output.tool_calls or not constraints["calls"].required
        if "content" in constraints and not output.tool_calls:
            jsonschema.validate(json.loads(output.content), CONTENT)


@every_library
class TestReasoning:
    JSON_CONTENT = '{"a": "</think><tool_call>"}'

    @pytest.mark.parametrize(
        ("prompt", "reasoning", "disallowed"),
        [
            ("assistant\n", "<think>\n{Hm.\n</think>\n\n", ["{Hm.</think>"]),
            ("assistant\n<think>\n", "{Hm.\n</think>\n\n", [""]),
            ("<think></think>", "", ["<think>Hm.</think>"]),
        ],
    )
    def test_reasoning_is_unconstrained_but_content_is_constrained(
        self, card, library, prompt, reasoning, disallowed
    ):
        harness = LayoutHarness(
            card, library, None, "qwen3", prompt, content=make_json_constraint(CONTENT)
        )
        output = harness.parse(reasoning + self.JSON_CONTENT)
        assert (output.reasoning, output.content) == (
            "{Hm." if reasoning else "",
            self.JSON_CONTENT,
        )
        assert harness.grammar.admits(reasoning + '{"a": "b"}')
        assert not harness.grammar.admits(reasoning + "Plain words.")
        assert not any(harness.grammar.admits(prefix + '{"a": "b"}') for prefix in disallowed)

    def test_the_model_may_skip_reasoning(self, card, library):
        harness = LayoutHarness(
            card, library, None, "qwen3", content=ChoiceConstraint(("yes", "no"))
        )
        assert (
            harness.parse_allowed("no").content
            == harness.parse_allowed("<think>yes</think>\n\nno").content
            == "no"
        )

    def test_a_regex_keeps_its_own_leading_whitespace(self, card, library):
        harness = LayoutHarness(
            card, library, None, "qwen3", "<think>", content=RegexConstraint(r"\n a")
        )
        assert harness.parse_allowed("Hm.</think>\n\n\n a").content == "\n a"

    def test_harmony_channels_are_separated(self, card, library):
        harness = LayoutHarness(
            card, library, None, "gpt_oss", content=make_json_constraint(CONTENT)
        )
        reasoning = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        output = harness.parse_allowed(reasoning + '<|channel|>final<|message|>{"a": "b"}')
        assert (output.reasoning, output.content) == ("Hm.", '{"a": "b"}')


@every_library
class TestToolCalls:
    def test_text_may_precede_the_calls_or_stand_alone(self, card, library):
        harness = LayoutHarness(card, library, "hermes", "qwen3", calls=allow_calls())
        two = f"{hermes('get', unit='C')}\n{hermes('get_weather', city='x')}"
        output = harness.parse_allowed(f"<think>Hm.</think>\n\nOne moment.\n{two}")
        assert (output.reasoning, output.content) == ("Hm.", "One moment.")
        assert calls_of(output) == [("get", {"unit": "C"}), ("get_weather", {"city": "x"})]
        assert harness.parse_allowed("No <tool> needed. ").content == "No <tool> needed. "

    def test_one_step_gives_reasoning_text_and_calls_in_order(self, card, library):
        harness = LayoutHarness(card, library, "hermes", "qwen3", calls=allow_calls())
        ids = list(map(ord, f"<think>Hm.</think>Wait.{hermes('get', unit='C')}"))
        call = ToolCallDelta(0, "get", '{"unit": "C"}')
        assert harness.begin().push_ordered(ids, "stop") == [
            Delta([], reasoning="Hm."),
            Delta([], "Wait."),
            Delta(ids, finish="tool_calls", tool_calls=[call]),
        ]

    @pytest.mark.parametrize("text", ['\t{"name": "get"}', "Ok <|python_tag|>{}"])
    def test_with_an_optional_marker_text_cannot_contain_a_call(self, card, library, text):
        harness = LayoutHarness(card, library, "llama3_json", calls=allow_calls())
        assert harness.parse_allowed("Ok {}").content == "Ok {}"
        assert not harness.grammar.admits(text)

    def test_without_parallel_calls_only_one_is_allowed(self, card, library):
        harness = LayoutHarness(
            card, library, "hermes", calls=allow_calls(required=True, parallel=False)
        )
        one = hermes("get", unit="C")
        assert harness.grammar.admits(one)
        assert not harness.grammar.admits(one * 2)

    def test_a_marker_in_a_string_is_part_of_it(self, card, library):
        harness = LayoutHarness(card, library, "hermes", calls=allow_calls())
        output = harness.parse_allowed(hermes("get_weather", city="</tool_call><tool_call>"))
        assert calls_of(output) == [("get_weather", {"city": "</tool_call><tool_call>"})]

    @pytest.mark.parametrize(("text", "value"), [("None", None), (" 007\n", " 007\n")])
    def test_a_nullable_tagged_value_is_null_or_exact_text(self, card, library, text, value):
        harness = LayoutHarness(card, library, "qwen3_coder", calls=allow_calls())
        tags = f"<parameter=unit>\nF\n</parameter>\n<parameter=note>\n{text}\n</parameter>"
        output = harness.parse_allowed(
            f"<tool_call>\n<function=get>\n{tags}\n</function>\n</tool_call>"
        )
        assert calls_of(output) == [("get", {"unit": "F", "note": value})]

    def test_a_schema_that_tags_cannot_hold_is_written_as_json(self, card, library):
        either = {
            "f": {
                "anyOf": [
                    make_closed_schema("a", a={"const": 1}),
                    make_closed_schema("b", b={"const": 2}),
                ]
            }
        }
        harness = LayoutHarness(card, library, "glm45", calls=allow_calls(schemas=either))
        assert calls_of(harness.parse_allowed('<tool_call>f{"b": 2}</tool_call>')) == [
            ("f", {"b": 2})
        ]

    def test_a_tool_that_is_not_strict_takes_any_json_object(self, card, library):
        harness = LayoutHarness(card, library, "hermes", calls=replace(allow_calls(), lax=("get",)))
        assert calls_of(harness.parse_allowed(hermes("get", unit=1))) == [("get", {"unit": 1})]

    def test_the_template_decides_which_of_mistrals_markups_applies(self, card, library):
        markup = get_tool_format("mistral").variants[-1]
        harness = LayoutHarness(card, library, "mistral", markup=markup, calls=allow_calls())
        output = harness.parse_allowed('[TOOL_CALLS]get[ARGS]{"unit": "C"}' * 2)
        assert calls_of(output) == [("get", {"unit": "C"})] * 2


@pytest.mark.parametrize(
    ("constraints", "text"),
    [
        ({"content": make_json_constraint(CONTENT)}, '{"a": "'),
        ({"content": make_json_constraint(CONTENT)}, r'{"\u0061": 1}'),
        ({"content": ChoiceConstraint(("yes",))}, "ye"),
        ({"calls": allow_calls(required=True)}, '{"name": "get", "arguments": {'),
    ],
)
def test_output_that_escaped_the_engines_grammar_is_an_error(card, constraints, text):
    with pytest.raises(EngineError, match="does not match the requested schema"):
        LayoutHarness(card, "llguidance", **constraints).parse(text)
