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


def join_prompt_texts(source: Chat | Text) -> str:
    """Return the texts that a chat template is likely to print, for want of its real output."""
    if isinstance(source, Text):
        return source.text
    texts = [str(source.tools), str(source.template_kwargs)]
    last_turn: list[str] = []
    for message in source.messages:
        texts.append(extract_text(message["content"]))
        texts += (str(call["function"]) for call in message.get("tool_calls", ()))
        # Most templates print other fields, such as reasoning, only after the last user message.
        if message["role"] == "user":
            last_turn.clear()
        last_turn += (str(v) for k, v in message.items() if k not in ("content", "tool_calls"))
    return "".join(texts + last_turn)
