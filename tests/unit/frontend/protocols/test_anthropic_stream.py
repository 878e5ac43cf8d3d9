"""The events of streamed tool calls, judged by the JSON parser that Anthropic's SDK uses."""

import json

import jiter
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dyn_cli.core.request import Delta, ToolCallDelta
from dyn_cli.frontend.protocols.anthropic.partial_json import JsonPrefixChecker
from dyn_cli.frontend.protocols.anthropic.stream import BlockEncoder
from dyn_cli.frontend.protocols.common.content_blocks import ContentBlocks

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text()
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8)
OBJECTS = st.dictionaries(st.text(), VALUES, min_size=1, max_size=3)
SLIPS = [*"{}[]:,\"\\\n'x0-. ", "\\ud83d", "\\ude00", "\\u12", "NaN", "True", "1e999", ""]


def release(text, size):
    """Return the text that a checker has released after each piece."""
    checker, released = JsonPrefixChecker(), [""]
    for start in range(0, len(text), size):
        released.append(released[-1] + checker.feed(text[start : start + size]))
    return released


@given(OBJECTS, st.booleans(), st.sampled_from([None, 1]), st.integers(1, 9))
def test_valid_arguments_are_released_up_to_their_closing_brace(value, is_ascii, indent, size):
    text = json.dumps(value, ensure_ascii=is_ascii, indent=indent)
    assert release(text, size)[-1] == text[:-1].rstrip()


@settings(max_examples=300)
@given(OBJECTS, st.integers(0, 999), st.integers(0, 1), st.sampled_from(SLIPS), st.integers(1, 9))
def test_no_slip_makes_the_sdk_raise_or_looks_complete(value, position, cut, slip, size):
    text = json.dumps(value)
    position %= len(text)
    text = text[:position] + slip + text[position + cut :]
    for released in filter(None, release(text, size)):
        assert text.startswith(released)
        assert isinstance(jiter.from_json(released.encode(), partial_mode=True), dict)
        with pytest.raises(json.JSONDecodeError):
            json.loads(released)


def stream_blocks(*deltas, buffered_tools=()):
    """Return each block's name or type and its pieces, after checking that none overlap."""
    content = ContentBlocks(str)
    encoder = BlockEncoder(lambda _: "s", hides_thinking=False, buffered_tools=buffered_tools)
    data = b"".join(encoder.encode(event) for delta in deltas for event in content.add(delta))
    blocks, is_open = [], False
    for line in (data + encoder.encode_waiting()).splitlines()[1::3]:
        event = json.loads(line.removeprefix(b"data: "))
        assert is_open != (event["type"] == "content_block_start")
        is_open = event["type"] != "content_block_stop"
        if "content_block" in event:
            blocks.append([event["content_block"].get("name", "text")])
        elif "delta" in event:
            blocks[-1].append(event["delta"].get("text") or event["delta"]["partial_json"])
        assert event["index"] == len(blocks) - 1
    assert not is_open
    return blocks


def piece(text, name=None, index=0, finish=None):
    return Delta([1], finish=finish, tool_calls=[ToolCallDelta(index, name, text)])


TEXT = Delta([1], "Text.", "stop")


def test_a_call_that_fails_before_its_first_value_is_left_out():
    assert stream_blocks(piece('{"a": ', "f"), piece("oops}"), TEXT) == [["text", "Text."]]


def test_a_call_that_fails_later_ends_without_its_closing_brace():
    blocks = stream_blocks(piece('{"a": "x"', "f"), piece(" oops}"), TEXT)
    assert blocks == [["f", '{"a": "x"'], ["text", "Text."]]


@pytest.mark.parametrize(("rest", "calls"), [("}", [["f", '{"a": "x"}']]), (" oops}", [])])
def test_a_buffered_call_is_sent_whole_or_not_at_all(rest, calls):
    blocks = stream_blocks(piece('{"a": "x"', "f"), piece(rest), TEXT, buffered_tools=["f"])
    assert blocks == [*calls, ["text", "Text."]]


def test_interleaved_calls_are_sent_one_after_the_other():
    assert stream_blocks(
        piece('{"a": "x', "f"),
        piece('{"b": "', "g", index=1),
        piece('y"}'),
        piece('z"}', index=1, finish="tool_calls"),
    ) == [["f", '{"a": "x', 'y"', "}"], ["g", '{"b": "z"}']]
