"""Finds out cheaply that a text is far too long for a model.

Tokenizing a text at once takes over 100 times its size in memory, so one that may be too long is
first counted in chunks, up to the point where that is certain.
"""

from collections.abc import Iterator

from dyn_cli.core.processing import Chat, Text
from dyn_cli.processing.chat.normalize import extract_text

_CHUNK_CHARS = 2**15
_PLAUSIBLE_CHARS_PER_TOKEN = 8
_ESTIMATE_MARGIN = 2  # chunk boundaries add tokens, and a chat template may drop text


class TextTooLong(Exception):
    """A text has at least `num_tokens` tokens, which is far more than its limit."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__(num_tokens)
        self.num_tokens = num_tokens


def may_be_too_long(num_chars: int, max_tokens: int) -> bool:
    return num_chars > max(_CHUNK_CHARS, max_tokens * _PLAUSIBLE_CHARS_PER_TOKEN)


def split_into_chunks(text: str) -> Iterator[str]:
    return (text[start : start + _CHUNK_CHARS] for start in range(0, len(text), _CHUNK_CHARS))


def check_estimate(num_tokens: int, max_tokens: int) -> None:
    """Raise `TextTooLong` if the chunks so far show that the text is over `max_tokens`."""
    if num_tokens > _ESTIMATE_MARGIN * max_tokens:
        raise TextTooLong(num_tokens)


def iter_input_chunks(source: Chat | Text) -> Iterator[str]:
    """Yield the text that a chat template is likely to print, in chunks, without rendering it."""
    rest = ""
    for text in _iter_input_texts(source):
        for piece in split_into_chunks(text):
            rest += piece
            if len(rest) >= _CHUNK_CHARS:
                yield rest
                rest = ""


def _iter_input_texts(source: Chat | Text) -> Iterator[str]:
    if isinstance(source, Text):
        yield source.text
        return
    is_last_turn = True
    for message in reversed(source.messages):
        yield extract_text(message["content"])
        yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))
        # Most templates print other fields, such as reasoning, only after the last user message.
        if is_last_turn:
            yield from (v for k, v in message.items() if isinstance(v, str) and k != "content")
        is_last_turn &= message["role"] != "user"
    yield from map(str, (*source.tools, *source.template_kwargs.values()))
