"""Puts an assistant's text back before its tool calls, for templates that leave that text out.

Giving the text a message of its own would show the model turns that announce a call and then end,
and it would imitate them. So the template renders the calls alone, with a random marker before the
first function's name, and the text is then inserted where the model wrote it.
"""

import os.path
import re
import secrets
from collections.abc import Callable

from dyn_cli.processing.chat.normalize import Message, extract_text

_MARKER = f"CALL{secrets.token_hex(8)}"
_MARKER_WITH_INDEX = re.compile(rf"{_MARKER}(\d+)_")


def render_with_call_text(
    messages: list[Message], call_opener: str, render: Callable[[list[Message]], str]
) -> str:
    """Render normalized messages. `call_opener` is the markup that begins a message's calls."""
    texts: dict[str, str] = {}
    marked = list(messages)
    for index, message in enumerate(messages):
        if message.get("tool_calls") and message["content"]:
            texts[str(index)] = extract_text(message["content"])
            marked[index] = _mark_first_call(message, f"{_MARKER}{index}_")
    if not texts:
        return render(messages)
    first, *rest = _MARKER_WITH_INDEX.split(render(marked))
    pieces = [first]
    for index_text, following in zip(rest[::2], rest[1::2], strict=True):
        before = pieces.pop()
        start = _find_start_of_calls(before, call_opener)
        pieces += [before[:start], texts.pop(index_text, ""), before[start:], following]
    return "".join(pieces)


def _mark_first_call(message: Message, marker: str) -> Message:
    call, *others = message["tool_calls"]
    function = call["function"] | {"name": marker + call["function"]["name"]}
    return message | {"content": "", "tool_calls": [call | {"function": function}, *others]}


def _find_start_of_calls(before_name: str, call_opener: str) -> int:
    """Return where the calls begin, in a prompt that is cut off at the first function's name."""
    # Some templates write the whole opener only for a conversation's first call.
    reversed_texts = [before_name[-len(call_opener) :][::-1], call_opener[::-1]]
    num_matching = len(os.path.commonprefix(reversed_texts))  # noqa: RUF071 (these are not paths)
    if num_matching < len(call_opener) // 4 and call_opener in before_name:
        return before_name.rindex(call_opener)  # The arguments come before the name.
    return len(before_name) - num_matching
