"""Extracting a custom tool's text from the JSON arguments that a model writes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.frontend.protocols.common.custom_tools import CustomInputDecoder, read_custom_input


def decode_in_pieces(arguments, size):
    decoder = CustomInputDecoder()
    pieces = [decoder.push(arguments[n : n + size]) for n in range(0, len(arguments), size)]
    return "".join(pieces), decoder.finish()


@given(
    st.text() | st.text('\\"u\n😀é'), st.booleans(), st.sampled_from([None, 2]), st.integers(1, 9)
)
def test_the_input_is_streamed_exactly(text, ensure_ascii, indent, size):
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii, indent=indent)
    assert decode_in_pieces(arguments, size) == (text, "")


@given(st.lists(st.sampled_from([*'\\"u0x}', r"\ud83d", r"\ude00", r"\u0041"])), st.integers(1, 9))
def test_broken_json_gives_valid_unicode_that_does_not_depend_on_the_pieces(parts, size):
    arguments = '{"input": "' + "".join(parts)
    whole = read_custom_input(arguments)
    assert "".join(decode_in_pieces(arguments, size)).encode() == whole.encode()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        (json.dumps({"note": "x" * 100, "input": "a"}), "a"),
        ("{}", ""),
        ('{"input": "cut o', "cut o"),
        ('{"input": {"a": 1}}', '{"input": {"a": 1}}'),
        ('{"a": "1", "b": "2"}', '{"a": "1", "b": "2"}'),
    ],
)
def test_other_arguments_lose_no_text(arguments, text):
    assert read_custom_input(arguments) == "".join(decode_in_pieces(arguments, 1)) == text
