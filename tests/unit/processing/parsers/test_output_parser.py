"""The order of parsed output, and its independence of how the tokens are chunked."""

import itertools
import json
from random import Random

import pytest

from dyn_cli.core.request import ChatContext, Decoding, Delta, ToolCallDelta, join_deltas
from dyn_cli.processing.parsers.deltas import DeltaBuilder
from dyn_cli.processing.parsers.formats import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    get_reasoning_format,
    get_tool_format,
    iter_markup,
)
from dyn_cli.processing.parsers.output_parser import build_output_parser
from tests.support.chats import CLOCK, WEATHER, hermes
from tests.support.parsing import TWO_CALLS, get_harness, list_in_order

TOOL_NAMES = [tool_format.names[0] for tool_format in TOOL_FORMATS]
REASONING_NAMES = [reasoning_format.names[0] for reasoning_format in REASONING_FORMATS]
EVERY_KIND = f"<think>Hm.</think>First.{hermes('get_time')}Then.{hermes('get_time')}"


def test_a_step_that_ends_a_call_and_begins_text_gives_the_call_first():
    harness = get_harness("hermes")
    start = harness.encode('<tool_call>{"name": "get_weather", "arguments": {"city": "Os')
    rest = harness.encode('lo"}}</tool_call>Done.')
    assert harness.run_steps([start, rest]) == [
        Delta(start, tool_calls=[ToolCallDelta(0, "get_weather", '{"city": "Os')]),
        Delta([], tool_calls=[ToolCallDelta(0, None, 'lo"}')]),
        Delta(rest, "Done.", "tool_calls"),
    ]


def test_a_step_gives_one_delta_for_each_change_of_kind():
    harness = get_harness("hermes", "qwen3")
    token_ids = harness.encode(EVERY_KIND)
    assert harness.run_steps([token_ids]) == [
        Delta([], reasoning="Hm."),
        Delta([], "First."),
        Delta([], tool_calls=[ToolCallDelta(0, "get_time", "{}")]),
        Delta([], "Then."),
        Delta(token_ids, finish="tool_calls", tool_calls=[ToolCallDelta(1, "get_time", "{}")]),
    ]


def test_the_public_push_still_gives_one_delta_for_a_step():
    harness = get_harness("hermes", "qwen3")
    token_ids = harness.encode(EVERY_KIND)
    calls = [ToolCallDelta(0, "get_time", "{}"), ToolCallDelta(1, "get_time", "{}")]
    expected = Delta(token_ids, "First.Then.", "tool_calls", "Hm.", calls)
    assert harness.begin().push(token_ids, "stop") == expected


def test_only_a_steps_last_delta_has_the_stop_string_and_the_used_tokens():
    harness = get_harness(None, "qwen3")
    used = harness.encode("<think>Hm.</think>Yes END")
    assert harness.run_steps([used + harness.encode(" more")], stop=("END",)) == [
        Delta([], reasoning="Hm."),
        Delta(used, "Yes ", "stop", stop_string="END"),
    ]


def test_the_end_of_a_call_goes_before_text_that_an_engines_parser_reports_first():
    builder = DeltaBuilder()
    builder.begin_call("f")
    builder.add_arguments('{"a": ')
    builder.take_deltas([1], None)
    builder.add_content("Done.")
    builder.add_arguments("1")
    builder.add_arguments("}")
    assert builder.take_deltas([2], None) == [
        Delta([], tool_calls=[ToolCallDelta(0, None, "1}")]),
        Delta([2], "Done."),
    ]


def test_a_call_without_arguments_is_completed_before_the_text_after_it():
    builder = DeltaBuilder()
    builder.begin_call("f")
    builder.add_content("Done.")
    assert builder.take_deltas([1], "stop") == [
        Delta([], tool_calls=[ToolCallDelta(0, "f", "{}")]),
        Delta([1], "Done.", "tool_calls"),
    ]


def make_damaged_output(random, tool_parser, formats):
    """Return valid markup with some pieces cut out of it and others inserted."""
    noise = [*iter_markup(formats), *'{}[]"\\,:= \n', "雪🦊", "STOP", "text"]
    text = "".join(random.choices(["<think>Hm.</think>", "Well, ", TWO_CALLS[tool_parser]], k=2))
    for _ in range(random.randrange(4)):
        at = random.randrange(len(text) + 1)
        text = text[:at] + random.choice(noise) + text[at + random.choice([0, 1, 9, 999]) :]
    return text


def split_randomly(random, items):
    edges = sorted(random.choices(range(len(items) + 1), k=random.randrange(12)))
    return [items[start:end] for start, end in itertools.pairwise([0, *edges, len(items)])]


def describe(deltas):
    return join_deltas(deltas), list_in_order(deltas)


@pytest.mark.parametrize("tool_parser", TOOL_NAMES)
@pytest.mark.parametrize("reasoning_parser", [None, *REASONING_NAMES])
def test_any_chunking_gives_the_same_output_in_the_same_order(tool_parser, reasoning_parser):
    random = Random(f"{tool_parser}/{reasoning_parser}")
    harness = get_harness(tool_parser, reasoning_parser)
    formats = get_tool_format(tool_parser), get_reasoning_format(reasoning_parser)

    def parse_tokens(steps, **options):
        return describe(harness.run_steps(steps, **options))

    def parse_text(pieces, finish, **decoding):
        chat = ChatContext(tools=[WEATHER, CLOCK])
        parser = build_output_parser(Decoding(**decoding), chat, *formats)
        for piece in pieces:
            parser.feed(piece)
        return describe(parser.take([], finish))

    for _ in range(24):
        text = make_damaged_output(random, tool_parser, formats)
        options = {
            "finish": random.choice(["stop", "length"]),
            "stop": random.choice([(), ("STOP",)]),
            "stop_in_reasoning": random.random() < 0.5,
        }
        token_ids = harness.encode(text)
        output, order = parse_tokens([token_ids], **options)
        assert parse_tokens([[n] for n in token_ids] or [[]], **options) == (output, order)
        assert parse_tokens(split_randomly(random, token_ids), **options) == (output, order)
        # Other tokenizers split the text in other places.
        expected = parse_text([text], **options)
        assert parse_text(text, **options) == expected
        assert parse_text(split_randomly(random, text), **options) == expected
        if output.finish == "tool_calls":
            assert all(isinstance(json.loads(call.arguments), dict) for call in output.tool_calls)
