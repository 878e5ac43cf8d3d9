"""What a plan's grammar admits, its reader reads: for every format, on both libraries."""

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
from dyn_cli.core.request import ChatContext, Delta, join_deltas
from dyn_cli.processing.parsers.formats import TOOL_FORMATS, get_reasoning_format
from dyn_cli.processing.parsers.reasoning import HarmonyFormat
from dyn_cli.processing.structured_output.constrained_output import ConstrainedOutputStream
from dyn_cli.processing.structured_output.layout import build_output_layout
from dyn_cli.processing.structured_output.rules import build_grammar_rule
from tests.support.chats import calls_of, hermes
from tests.support.grammars import Compiled, of_schema

every_library = pytest.mark.parametrize("name", GRAMMAR_BACKENDS)
every_format = pytest.mark.parametrize("fmt", TOOL_FORMATS, ids=lambda fmt: fmt.names[0])


def closed(*required, **properties):
    named = {"properties": properties, "required": list(required)}
    return {"type": "object", **named, "additionalProperties": False}


SCHEMAS = {
    "get_weather": closed("city", city={"type": "string"}, days={"type": "integer"}),
    "get": closed("unit", unit={"enum": ["C", "F"]}, note={"type": ["string", "null"]}),
}
CONTENT = closed("a", a={"type": "string"})
OSLO = ("get_weather", {"city": "Oslo", "days": 2})


def calls(*, required=False, parallel=True, schemas=SCHEMAS):
    texts = {name: json.dumps(schema) for name, schema in schemas.items()}
    return ToolCallConstraint(schemas=texts, required=required, parallel=parallel)


class Characters:
    def push(self, token_ids, finish):
        return Delta(token_ids, "".join(map(chr, token_ids)), finish)


class Planned:
    def __init__(self, card, name, tools=None, reasoning=None, prompt="", template="", **asked):
        card = replace(card, tool_parser=tools, chat_templates={"default": template})
        asked = StructuredOutputs(param="p", **asked)
        self.plan = build_output_layout(
            asked, card, ChatContext(), get_reasoning_format(reasoning), prompt
        )
        self.grammar = Compiled(name, build_grammar_rule(self.plan))

    def read(self, text, finish="stop"):
        ids = list(map(ord, text))
        whole = ConstrainedOutputStream(self.plan, Characters()).push(ids, finish)
        answer = ConstrainedOutputStream(self.plan, Characters())
        pieces = [*(answer.push([n], None) for n in ids), answer.push([], finish)]
        assert join_deltas(pieces) == join_deltas([whole])
        return whole

    def __call__(self, text):
        assert self.grammar.admits(text)
        return self.read(text)


def planned_for(card, name, fmt, **asked):
    reasoning = "gpt_oss" if isinstance(fmt, HarmonyFormat) else "qwen3"
    return Planned(card, name, fmt.names[0], reasoning, **asked)


@every_library
@every_format
@pytest.mark.parametrize("required", [False, True])
def test_a_model_may_write_calls_as_it_was_taught(card, name, fmt, required):
    planned = planned_for(card, name, fmt, calls=calls(required=required))
    text = fmt.example
    if fmt.names[0] == "pythonic":
        text = f"[{json.dumps({'name': OSLO[0], 'arguments': OSLO[1]})}]"
    answer = planned(text)
    assert (calls_of(answer), answer.content, answer.finish) == ([OSLO], "", "tool_calls")
    assert not planned.grammar.admits(text.replace("2", "two"))
    assert not planned.grammar.admits(text.replace("get_weather", "get_news"))
    for end in range(len(text)):
        assert planned.read(text[:end], "length").finish == "length"


@pytest.mark.slow
@every_library
@every_format
@pytest.mark.parametrize(
    "asked",
    [
        {"calls": calls(required=True)},
        {"calls": calls()},
        {"calls": calls(), "content": of_schema(CONTENT)},
    ],
    ids=["required", "auto", "with content"],
)
def test_every_random_answer_is_read_as_valid(card, name, fmt, asked):
    planned, random = planned_for(card, name, fmt, **asked), Random(0)
    texts = {planned.grammar.walk(random, limit=400) for _ in range(25)} - {None}
    assert texts or planned.plan.calls.markup.tags  # a walk rarely spells a closing tag
    for answer in map(planned.read, texts):
        for function, arguments in calls_of(answer):
            jsonschema.validate(arguments, SCHEMAS[function])
        assert answer.tool_calls or not asked["calls"].required
        if "content" in asked and not answer.tool_calls:
            jsonschema.validate(json.loads(answer.content), CONTENT)


@every_library
class TestThinking:
    ANSWER = '{"a": "</think><tool_call>"}'

    @pytest.mark.parametrize(
        ("prompt", "thought", "others"),
        [
            ("assistant\n", "<think>\n{Hm.\n</think>\n\n", ["{Hm.</think>"]),
            ("assistant\n<think>\n", "{Hm.\n</think>\n\n", [""]),
            ("<think></think>", "", ["<think>Hm.</think>"]),
        ],
    )
    def test_it_is_free_and_the_answer_is_not(self, card, name, prompt, thought, others):
        planned = Planned(card, name, None, "qwen3", prompt, content=of_schema(CONTENT))
        answer = planned.read(thought + self.ANSWER)
        assert (answer.reasoning, answer.content) == ("{Hm." * bool(thought), self.ANSWER)
        assert planned.grammar.admits(thought + '{"a": "b"}')
        assert not planned.grammar.admits(thought + "Plain words.")
        assert not any(planned.grammar.admits(other + '{"a": "b"}') for other in others)

    def test_a_model_that_skips_it_still_answers_in_content(self, card, name):
        planned = Planned(card, name, None, "qwen3", content=ChoiceConstraint(("yes", "no")))
        assert planned("no").content == planned("<think>yes</think>\n\nno").content == "no"

    def test_a_shape_keeps_its_own_white_space(self, card, name):
        planned = Planned(card, name, None, "qwen3", "<think>", content=RegexConstraint(r"\n a"))
        assert planned("Hm.</think>\n\n\n a").content == "\n a"

    def test_channels(self, card, name):
        planned = Planned(card, name, None, "gpt_oss", content=of_schema(CONTENT))
        thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        answer = planned(thought + '<|channel|>final<|message|>{"a": "b"}')
        assert (answer.reasoning, answer.content) == ("Hm.", '{"a": "b"}')


@every_library
class TestCalls:
    def test_prose_may_come_first_or_alone(self, card, name):
        planned = Planned(card, name, "hermes", "qwen3", calls=calls())
        two = f"{hermes('get', unit='C')}\n{hermes('get_weather', city='x')}"
        answer = planned(f"<think>Hm.</think>\n\nOne moment.\n{two}")
        assert (answer.reasoning, answer.content) == ("Hm.", "One moment.")
        assert calls_of(answer) == [("get", {"unit": "C"}), ("get_weather", {"city": "x"})]
        assert planned("No <tool> needed. ").content == "No <tool> needed. "

    @pytest.mark.parametrize("text", ['\t{"name": "get"}', "Ok <|python_tag|>{}"])
    def test_a_bare_formats_prose_holds_no_call(self, card, name, text):
        planned = Planned(card, name, "llama3_json", calls=calls())
        assert planned("Ok {}").content == "Ok {}"
        assert not planned.grammar.admits(text)

    def test_without_parallel_calls_one_ends_the_answer(self, card, name):
        planned = Planned(card, name, "hermes", calls=calls(required=True, parallel=False))
        assert planned.grammar.admits(one := hermes("get", unit="C"))
        assert not planned.grammar.admits(one * 2)

    def test_a_marker_in_a_string_is_part_of_it(self, card, name):
        planned = Planned(card, name, "hermes", calls=calls())
        answer = planned(hermes("get_weather", city="</tool_call><tool_call>"))
        assert calls_of(answer) == [("get_weather", {"city": "</tool_call><tool_call>"})]

    @pytest.mark.parametrize(("text", "value"), [("None", None), (" 007\n", " 007\n")])
    def test_tagged_values(self, card, name, text, value):
        planned = Planned(card, name, "qwen3_coder", calls=calls())
        tags = f"<parameter=unit>\nF\n</parameter>\n<parameter=note>\n{text}\n</parameter>"
        answer = planned(f"<tool_call>\n<function=get>\n{tags}\n</function>\n</tool_call>")
        assert calls_of(answer) == [("get", {"unit": "F", "note": value})]

    def test_a_schema_that_tags_cannot_hold_is_written_as_json(self, card, name):
        either = {"f": {"anyOf": [closed("a", a={"const": 1}), closed("b", b={"const": 2})]}}
        planned = Planned(card, name, "glm45", calls=calls(schemas=either))
        assert calls_of(planned(hermes("f", b=2))) == [("f", {"b": 2})]

    def test_the_template_tells_which_of_mistrals_layouts_applies(self, card, name):
        planned = Planned(card, name, "mistral", template="[ARGS]", calls=calls())
        answer = planned('[TOOL_CALLS]get[ARGS]{"unit": "C"}' * 2)
        assert calls_of(answer) == [("get", {"unit": "C"})] * 2


@pytest.mark.parametrize(
    ("asked", "text"),
    [
        ({"content": of_schema(CONTENT)}, '{"a": "'),
        ({"content": of_schema(CONTENT)}, r'{"\u0061": 1}'),
        ({"content": ChoiceConstraint(("yes",))}, "ye"),
        ({"calls": calls(required=True)}, '{"name": "get", "arguments": {'),
    ],
)
def test_an_answer_that_got_past_the_engines_grammar_is_an_error(card, asked, text):
    with pytest.raises(EngineError, match="does not match the requested schema"):
        Planned(card, "llguidance", **asked).read(text)
