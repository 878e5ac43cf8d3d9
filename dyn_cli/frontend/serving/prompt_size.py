"""Refuses a hopeless prompt early. Tokenizing it whole takes over 100 times its size in memory."""

from collections.abc import Iterator

from dyn_cli.core.errors import InvalidRequest, PromptTooLong
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.processing.chat.normalize import extract_text

_PIECE_CHARS = 2**15
_PLAUSIBLE_BYTES_PER_TOKEN = 8
_MARGIN = 2  # cuts add tokens, and templates may drop text


async def encode_within(
    limit_tokens: int, model: ServedModel, source: Chat | Text, size_bytes: int, salt: str | None
) -> Prompt:
    """The result may still be over the limit, by a small factor."""
    if isinstance(source, Chat) and source.template is not None and model.plan.helpers:
        raise InvalidRequest(
            "chat_template works only with dyn's built-in preprocessor, and this model uses "
            "another. Start the server with --chat-template instead.",
            "chat_template",
        )
    suspect = size_bytes > max(_PIECE_CHARS, limit_tokens * _PLAUSIBLE_BYTES_PER_TOKEN)
    if suspect and model.plan.preprocessor.code != "user":  # theirs may shorten it on purpose
        text, count = "".join(_texts(source)), 0
        for start in range(0, len(text), _PIECE_CHARS):
            piece = Text(text[start : start + _PIECE_CHARS], add_special_tokens=False)
            count += len((await model.preprocessing.encode(piece, size_bytes, salt)).token_ids)
            if count > _MARGIN * limit_tokens:
                raise PromptTooLong(count, model.context_length, or_more=True)
    return await model.preprocessing.encode(source, size_bytes, salt)


def _texts(source: Chat | Text) -> Iterator[str]:
    if isinstance(source, Text):
        yield source.text
        return
    for message in source.messages:
        yield extract_text(message["content"])
        yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))
    yield from map(str, source.tools)
