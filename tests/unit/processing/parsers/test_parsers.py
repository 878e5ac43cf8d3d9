import functools
import itertools
import json
from random import Random

import pytest

from dyn_cli.core.request import ChatContext, Decoding, join_deltas
from dyn_cli.processing.parsers import formats
from dyn_cli.processing.parsers.output_parser import build_output_parser
from tests.support.chats import CLOCK, WEATHER, Parsing, calls_of, hermes, tool
from tests.support.models import card_of, copy_model, model_dir

OSLO = ("get_weather", {"city": "Oslo", "days": 2})
TIME = ("get_time", {})
TOOL_NAMES = [fmt.names[0] for fmt in formats.TOOL_FORMATS]
REASONING_NAMES = [fmt.names[0] for fmt in formats.REASONING_FORMATS]
every_format = pytest.mark.parametrize("name", TOOL_NAMES)


def deepseek(text):
    return text.replace("<|", "<\uff5c").replace("|>", "\uff5c>").replace("~", "\u2581")


# A call without arguments, then OSLO, as each model writes them.
TWO_CALLS = {
    "hermes": f"{hermes('get_time')}\n{hermes(OSLO[0], **OSLO[1])}",
    "qwen3_coder": "<tool_call>\n<function=get_time>\n</function>\n</tool_call>\n"
    + formats.get_tool_format("qwen3_coder").example,
    "glm45": "<tool_call>get_time</tool_call>" + formats.get_tool_format("glm45").example,
    "mistral": '[TOOL_CALLS]get_time[ARGS]{}[TOOL_CALLS]get_weather{"city": "Oslo", "days": 2}',
    "deepseek_v3": deepseek(
        "<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>get_time\n```json\n{}\n```"
        "<|tool~call~end|>\n<|tool~call~begin|>function<|tool~sep|>get_weather\n```json\n"
        '{"city": "Oslo", "days": 2}\n```<|tool~call~end|><|tool~calls~end|>'
    ),
    "deepseek_v31": deepseek(
        "<|tool~calls~begin|><|tool~call~begin|>get_time<|tool~sep|>{}<|tool~call~end|>"
        '<|tool~call~begin|>get_weather<|tool~sep|>{"city": "Oslo", "days": 2}<|tool~call~end|>'
        "<|tool~calls~end|>"
    ),
    "llama3_json": '<|python_tag|>{"name": "get_time", "parameters": {}}; '
    + formats.get_tool_format("llama3_json").example,
    "pythonic": "<|python_start|>[get_time(), get_weather(city='Oslo', days=2)]<|python_end|>",
    "openai": "<|end|><|start|>assistant to=functions.get_time<|channel|>commentary<|message|>{}"
    "<|call|><|start|>assistant" + formats.get_tool_format("openai").example,
}


@functools.cache
def parsing(tools=None, reasoning=None):
    return Parsing(card_of(model_dir()), tools, reasoning)


def summary(answer):
    return answer.reasoning, answer.content, calls_of(answer), answer.finish


class TestToolCalls:
    @every_format
    def test_one_call(self, name):
        answer = parsing(name)(formats.get_tool_format(name).example)
        assert summary(answer) == ("", "", [OSLO], "tool_calls")

    @every_format
    def test_text_and_two_calls_the_first_without_arguments(self, name):
        answer = parsing(name)("Let me look." + TWO_CALLS[name])
        assert summary(answer) == ("", "Let me look.", [TIME, OSLO], "tool_calls")
        assert [call.index for call in answer.tool_calls] == [0, 1]
        assert answer.tool_calls[0].arguments == "{}"

    @every_format
    @pytest.mark.parametrize(
        "text", [" a < b, [x] {y}\n", '{"name": "Ann", "parameters": {}}', "[print(a=1)]", "<tool"]
    )
    def test_ordinary_text_is_unchanged(self, name, text):
        assert summary(parsing(name)(text)) == ("", text, [], "stop")

    @pytest.mark.parametrize("name", [name for name in TOOL_NAMES if name != "openai"])
    def test_without_tools_nothing_is_a_call(self, name):
        text = formats.get_tool_format(name).example
        assert summary(parsing(name)(text, tools=())) == ("", text, [], "stop")

    @pytest.mark.parametrize("name", [name for name in TOOL_NAMES if name != "pythonic"])
    def test_a_long_argument_streams_as_it_comes(self, name):
        text = formats.get_tool_format(name).example.replace("Oslo", "word " * 50)
        assert sum(bool(delta.tool_calls) for delta in parsing(name).streamed(text)) > 50

    @every_format
    def test_a_call_cut_by_the_limit_ends_with_length(self, name):
        text = formats.get_tool_format(name).example
        answer = parsing(name)(text[: text.index("days")], finish="length")
        assert (answer.finish, answer.content) == ("length", "")
        assert answer.tool_calls[0].arguments.startswith('{"city": "Oslo"')

    @every_format
    def test_a_call_that_the_model_abandons_comes_back_as_content(self, name):
        text = formats.get_tool_format(name).example.partition("slo")[0]
        answer = parsing(name)(text)
        assert (answer.content, answer.finish) == (text, "stop")

    def test_an_answer_with_one_broken_call_does_not_finish_with_tool_calls(self):
        broken = '<tool_call>{"name": "get_weather", "arguments": {"city": Oslo}}</tool_call>'
        answer = parsing("hermes")(hermes("get_time") + broken)
        assert (answer.content, answer.finish) == (broken, "stop")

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
    def test_malformed_markup_is_content(self, text):
        assert summary(parsing("hermes")(text)) == ("", text, [], "stop")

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
    def test_json_as_models_really_write_it(self, body, arguments):
        answer = parsing("hermes")(f"<tool_call>{body}</tool_call>")
        assert summary(answer) == ("", "", [("f", arguments)], "tool_calls")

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
    def test_tagged_values_keep_their_space_and_are_typed_by_the_schema(
        self, name, markup, schema, text, value
    ):
        output = f"<tool_call>{markup.format(text)}\n</tool_call>"
        assert calls_of(parsing(name)(output, tools=[tool("f", v=schema)])) == [("f", {"v": value})]

    def test_text_that_trails_a_whole_call_is_kept(self):
        answer = parsing("hermes")('<tool_call>{"name": "get_time", "arguments": {}, "oh" well')
        assert summary(answer) == ("", ', "oh" well', [TIME], "tool_calls")

    def test_a_value_that_the_model_leaves_unclosed_ends_at_the_next_tag(self):
        text = formats.get_tool_format("qwen3_coder").example.replace("</parameter>\n", "")
        assert summary(parsing("qwen3_coder")(text)) == ("", "", [OSLO], "tool_calls")

    def test_python_literals_become_json(self):
        text = "[get_time(a=None, b=[1, (2.5, -3)], c={'k': true}, d='it\\'s, (ok)\\n')]"
        arguments = {"a": None, "b": [1, [2.5, -3]], "c": {"k": True}, "d": "it's, (ok)\n"}
        assert calls_of(parsing("pythonic")(text)) == [("get_time", arguments)]

    def test_python_is_never_evaluated(self):
        text = "[get_time(a=len('abc'))]"
        assert summary(parsing("pythonic")(text)) == ("", text, [], "stop")

    def test_markers_that_are_special_tokens_are_seen_and_others_are_not(self, tmp_path):
        tokenizer = parsing().tokenizer.from_file(
            file := str(copy_model(tmp_path) / "tokenizer.json")
        )
        tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"])
        tokenizer.save(file)
        parse = Parsing(card_of(tmp_path), "mistral", "mistral")
        answer = parse("[THINK]Hm.[/THINK]<|im_start|>[TOOL_CALLS]get_time[ARGS]{}")
        assert summary(answer) == ("Hm.", "", [TIME], "tool_calls")


class TestReasoning:
    @pytest.mark.parametrize(
        ("name", "prompt", "text", "expected"),
        [
            ("qwen3", "Hi", "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
            ("qwen3", "Hi", "Write <think> tags.", ("", "Write <think> tags.")),
            ("qwen3", "Hi<think>\n", "Hm.</think>Yes.", ("Hm.", "Yes.")),
            ("qwen3", "Hi<think>\n", "Never done", ("Never done", "")),
            ("deepseek-r1", "Hi", "Hm.</think>Yes.", ("Hm.", "Yes.")),
            ("deepseek_r1", "Hi<think>\n\n</think>\n\n", "Yes.", ("", "Yes.")),
            (
                "gpt-oss",
                "Hi",
                "<|channel|>analysis<|message|>Hm.<|end|>"
                "<|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
                ("Hm.", "Yes."),
            ),
        ],
    )
    def test_thinking_is_split_from_the_answer(self, name, prompt, text, expected):
        answer = parsing(None, name)(text, prompt=prompt)
        assert (answer.reasoning, answer.content) == expected

    def test_with_thinking_off_calls_are_not_reasoning(self):
        parse = parsing("hermes", "deepseek_r1")
        answer = parse(TWO_CALLS["hermes"], prompt="<think>\n\n</think>\n\n")
        assert summary(answer) == ("", "", [TIME, OSLO], "tool_calls")

    def test_a_call_ends_thinking_that_is_never_closed(self):
        answer = parsing("hermes", "qwen3")(f"<think>Plan.\n{hermes('get_time')}")
        assert summary(answer) == ("Plan.", "", [TIME], "tool_calls")

    def test_a_call_inside_the_thinking_is_only_a_thought(self):
        answer = parsing("hermes", "qwen3")(f"<think>{hermes('get_time')}</think>No.")
        assert summary(answer) == (hermes("get_time"), "No.", [], "stop")

    @pytest.mark.parametrize(
        ("inside", "expected"), [(False, ("Q: hm", "7 ")), (True, ("", ""))], ids=str
    )
    def test_stop_strings_skip_the_thinking_unless_asked(self, inside, expected):
        parse = parsing(None, "qwen3")
        answer = parse("<think>Q: hm</think>7 Q: more", stop=("Q:",), stop_in_reasoning=inside)
        assert (answer.reasoning, answer.content, answer.finish) == (*expected, "stop")


def mangled(random, tools, reasoning):
    """Sound markup, with pieces cut out of it and others put in."""
    markers = [
        *formats.iter_markup((formats.get_tool_format(tools), formats.get_reasoning_format(reasoning)))
    ]
    noise = [*markers, *'{}[]"\\,:= \n', "雪🦊", "STOP", "text"]
    text = "".join(random.choices(["<think>Hm.</think>", "Well, ", TWO_CALLS[tools]], k=2))
    for _ in range(random.randrange(4)):
        at = random.randrange(len(text) + 1)
        text = text[:at] + random.choice(noise) + text[at + random.choice([0, 1, 9, 999]) :]
    return text


def cut(random, items):
    edges = sorted(random.choices(range(len(items) + 1), k=random.randrange(12)))
    return [items[start:end] for start, end in itertools.pairwise([0, *edges, len(items)])]


@pytest.mark.slow
@every_format
@pytest.mark.parametrize("reasoning", [None, *REASONING_NAMES])
def test_any_chunking_gives_the_unstreamed_answer(name, reasoning):
    random, parse = Random(f"{name}/{reasoning}"), parsing(name, reasoning)
    syntax = formats.get_tool_format(name), formats.get_reasoning_format(reasoning)

    def from_text(pieces, finish, **decoding):
        parser = build_output_parser(
            Decoding(**decoding), ChatContext(tools=[WEATHER, CLOCK]), *syntax
        )
        for piece in pieces:
            parser.feed(piece)
        return join_deltas(parser.take([], finish))

    for _ in range(40):
        text = mangled(random, name, reasoning)
        options = {
            "finish": random.choice(["stop", "length"]),
            "stop": random.choice([(), ("STOP",)]),
            "stop_in_reasoning": random.random() < 0.5,
        }
        whole = parse(text, **options)
        assert join_deltas(list(parse.deltas(cut(random, parse.ids(text)), **options))) == whole
        # Other tokenizers cut the text in other places.
        expected = from_text([text], **options)
        assert from_text(text, **options) == from_text(cut(random, text), **options) == expected
        if whole.finish == "tool_calls":
            assert all(isinstance(json.loads(call.arguments), dict) for call in whole.tool_calls)
