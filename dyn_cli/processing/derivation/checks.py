"""Checks whether a format reads back replies that the chat template has rendered.

The names, keys and values here differ from those from which a format is derived.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

from dyn_cli.core.output_format import OutputFormat
from dyn_cli.core.request import ChatContext, Decoding, join_deltas
from dyn_cli.processing.derivation.reasoning import render_answer
from dyn_cli.processing.derivation.replies import Reply, ReplyRenderer, build_tools
from dyn_cli.processing.parsers.formats import ToolFormat
from dyn_cli.processing.parsers.markup import compile_markup, is_tag
from dyn_cli.processing.parsers.output_parser import build_output_parser
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.writing import Call

_SIMPLE = ("look_up", {"query": "cats"})
_SCALARS = ("book_room", {"city": "Oslo", "guests": 12, "paid": False})
_NESTED = (
    "plan_trip",
    {"stops": ["Bergen", "Bod\u00f8"], "when": {"month": "May", "days": [3, 4]}},
)
_CODE = ("write_file", {"path": "a.py", "text": "if a < b:\n    f('x', y=[\"z\"])\n    g()"})
_LOOKS_TYPED = ("mail.send-v2", {"code": "007", "flag": "true"})
_NO_ARGUMENTS: Call = ("get_time", {})

SIMPLEST_CHECK = "a call"
ESSENTIAL_CHECKS = {
    SIMPLEST_CHECK: Reply(calls=[_SIMPLE]),
    "numbers and booleans": Reply(calls=[_SCALARS]),
    "parallel calls": Reply(calls=[_SIMPLE, _SCALARS]),
}
"""A derived format is used only if it passes all of these."""
_CHECKS = {
    **ESSENTIAL_CHECKS,
    "a call without arguments": Reply(calls=[_NO_ARGUMENTS]),
    "text before a call": Reply(content="One moment.", calls=[_SIMPLE]),
    "reasoning before a call": Reply("Which tool?", calls=[_SIMPLE]),
    "arrays and objects": Reply(calls=[_NESTED]),
    "strings with quotes and line breaks": Reply(calls=[_CODE]),
    "strings that look like numbers": Reply(calls=[_LOOKS_TYPED]),
}
CHECKED_CALLS = [call for reply in _CHECKS.values() for call in reply.calls]
_CHAT = ChatContext(tools=build_tools(CHECKED_CALLS))


class RenderedCheck(NamedTuple):
    """A reply as the template writes it, and what a parser has to find in that."""

    name: str
    text: str
    expected: Reply


def render_checks(replies: ReplyRenderer, output_format: OutputFormat) -> Iterator[RenderedCheck]:
    """Yield each check whose calls the template writes. It may leave out the other parts."""
    reasoning = output_format.reasoning
    for name, reply in _CHECKS.items():
        text = replies.render(reply)
        if not (reasoning and reply.reasoning and reply.reasoning in text):
            reply = reply._replace(reasoning="")
            text = render_answer(replies, reply, reasoning)
        if all(function in text for function, _ in reply.calls):
            content = reply.content if reply.content in text else ""
            yield RenderedCheck(name, text, reply._replace(content=content))


def passes_check(
    check: RenderedCheck, tool_format: ToolFormat | HarmonyFormat, output_format: OutputFormat
) -> bool:
    markup, expected = output_format.reasoning, check.expected
    reasoning_format = ThinkTagFormat.from_markup(markup) if markup else None
    chat = ChatContext(tools=_CHAT.tools, reasoning_open=bool(expected.reasoning))
    parser = build_output_parser(
        Decoding(), chat, tool_format, reasoning_format, output_format.content
    )
    parser.feed(check.text)
    output = join_deltas(parser.take([], "stop"))
    if output.finish != "tool_calls":
        return False
    calls = [(call.name or "", json.loads(call.arguments)) for call in output.tool_calls]
    # A turn with calls may have a stop token of its own, which the model's files need not name.
    content, last_atom = output.content.strip(), compile_markup(check.text)[-1]
    content = content.removesuffix(last_atom).strip() if is_tag(last_atom) else content
    return Reply(output.reasoning, content, calls) == expected
