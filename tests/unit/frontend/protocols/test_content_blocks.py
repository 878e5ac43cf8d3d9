"""The order in which blocks open and close, as the Responses and Messages streams show it."""

from dyn_cli.core.request import Delta, ToolCallDelta
from dyn_cli.frontend.protocols.common.content_blocks import ContentBlocks


def list_closed_blocks(*deltas):
    """Return each block as it is at the moment that it closes."""
    content = ContentBlocks(lambda index: f"call_{index}")
    return [
        (block.name or block.kind, block.text, block.is_incomplete)
        for delta in deltas
        for action, block in content.add(delta)
        if action == "close"
    ]


def test_an_open_call_finishes_before_text_in_the_same_delta_starts():
    assert list_closed_blocks(
        Delta([1], tool_calls=[ToolCallDelta(0, "f", '{"a": ')]),
        Delta([2], "Done.", "tool_calls", tool_calls=[ToolCallDelta(0, None, "1}")]),
    ) == [("f", '{"a": 1}', False), ("text", "Done.", False)]


def test_a_new_call_follows_the_reasoning_and_text_in_its_delta():
    delta = Delta([1], "Wait.", "tool_calls", "Hm.", [ToolCallDelta(0, "f", "{}")])
    assert [name for name, *_ in list_closed_blocks(delta)] == ["reasoning", "text", "f"]


def test_text_goes_between_the_end_of_one_call_and_the_start_of_the_next():
    pieces = [ToolCallDelta(0, None, "}"), ToolCallDelta(1, "g", "{"), ToolCallDelta(1, None, "}")]
    assert list_closed_blocks(
        Delta([1], tool_calls=[ToolCallDelta(0, "f", "{")]),
        Delta([2], "And", "tool_calls", tool_calls=pieces),
    ) == [("f", "{}", False), ("text", "And", False), ("g", "{}", False)]


def test_a_call_whose_arguments_continue_after_other_blocks_closes_at_the_end():
    assert list_closed_blocks(
        Delta([1], tool_calls=[ToolCallDelta(0, "f", "{")]),
        Delta([2], "Text."),
        Delta([3], finish="tool_calls", tool_calls=[ToolCallDelta(0, None, "}")]),
    ) == [("text", "Text.", False), ("f", "{}", False)]


def test_a_call_that_never_becomes_valid_closes_as_incomplete():
    assert list_closed_blocks(
        Delta([1], tool_calls=[ToolCallDelta(0, "f", "{oops")]), Delta([2], "Text.", "stop")
    ) == [("text", "Text.", False), ("f", "{oops", True)]
