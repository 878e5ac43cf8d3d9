"""Separating reasoning from content and tool calls."""

import pytest

from tests.support.chats import hermes
from tests.support.parsing import TIME_CALL, TWO_CALLS, WEATHER_CALL, get_harness, summarize


@pytest.mark.parametrize(
    ("name", "prompt", "text", "expected"),
    [
        ("qwen3", "Hi", "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
        ("qwen3", "Hi", "Write <think> tags.", ("", "Write <think> tags.")),
        ("qwen3", "Hi<think>\n", "Hm.</think>Yes.", ("Hm.", "Yes.")),
        ("qwen3", "Hi<think>\n", "Good morning!", ("Good morning!", "Good morning!")),
        ("deepseek_r1", "Hi", "Good morning!", ("Good morning!", "Good morning!")),
        ("qwen3", "Hi", "<think>Never done", ("Never done", "")),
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
def test_reasoning_is_separated_from_content(name, prompt, text, expected):
    parsed = get_harness(None, name).parse(text, prompt=prompt)
    assert (parsed.reasoning, parsed.content) == expected


def test_reasoning_that_a_limit_or_a_stop_string_cuts_is_not_the_answer():
    harness, options = get_harness(None, "qwen3"), {"prompt": "<think>\n"}
    assert summarize(harness.parse("Hm", finish="length", **options)) == ("Hm", "", [], "length")
    stopped = harness.parse("Hm END", stop=("END",), stop_in_reasoning=True, **options)
    assert summarize(stopped) == ("Hm ", "", [], "stop")


def test_with_thinking_off_calls_are_not_reasoning():
    harness = get_harness("hermes", "deepseek_r1")
    parsed = harness.parse(TWO_CALLS["hermes"], prompt="<think>\n\n</think>\n\n")
    assert summarize(parsed) == ("", "", [TIME_CALL, WEATHER_CALL], "tool_calls")


def test_a_call_ends_reasoning_that_is_never_closed():
    parsed = get_harness("hermes", "qwen3").parse(f"<think>Plan.\n{hermes('get_time')}")
    assert summarize(parsed) == ("Plan.", "", [TIME_CALL], "tool_calls")


def test_a_call_inside_closed_reasoning_stays_reasoning():
    parsed = get_harness("hermes", "qwen3").parse(f"<think>{hermes('get_time')}</think>No.")
    assert summarize(parsed) == (hermes("get_time"), "No.", [], "stop")


@pytest.mark.parametrize(
    ("inside", "expected"), [(False, ("Q: hm", "7 ")), (True, ("", ""))], ids=str
)
def test_stop_strings_apply_to_reasoning_only_on_request(inside, expected):
    harness = get_harness(None, "qwen3")
    parsed = harness.parse("<think>Q: hm</think>7 Q: more", stop=("Q:",), stop_in_reasoning=inside)
    assert (parsed.reasoning, parsed.content, parsed.finish) == (*expected, "stop")
