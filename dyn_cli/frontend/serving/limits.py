"""The limits on a request's size, which keep one client from exhausting a frontend's memory."""

from collections.abc import Iterator, Sequence

import msgspec

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import InvalidRequest, PromptTooLong, RequestTooLarge
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import Request
from dyn_cli.core.sizes import format_size
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.validation import FieldNames
from dyn_cli.processing.chat.normalize import extract_text

_MAX_EXPANSION = 4  # times --dyn-max-body-size
_CHUNK_CHARS = 2**15
_PLAUSIBLE_BYTES_PER_TOKEN = 8
_ESTIMATE_MARGIN = 2  # chunk boundaries add tokens, and a chat template may drop text


def check_counts(request: GenerationRequest, limits: RequestLimits) -> None:
    """Reject a request with too many choices, stop strings, messages or tools."""
    names = request.field_names
    _check_count(request.num_sequences, limits.max_n, "choices", "n", "--dyn-max-n")
    num_stops = len(request.decoding.stop)
    _check_count(num_stops, limits.max_stops, "stop strings", names["stop"], "--dyn-max-stops")
    for source in request.sources:
        if isinstance(source, Chat):
            check_chat_counts(source, limits, names)


def check_chat_counts(chat: Chat, limits: RequestLimits, names: FieldNames) -> None:
    num_messages, param = len(chat.messages), names["messages"]
    _check_count(num_messages, limits.max_messages, "messages", param, "--dyn-max-messages")
    num_tools = len(chat.tools) + len(chat.deferred_tools)
    _check_count(num_tools, limits.max_tools, "tools", "tools", "--dyn-max-tools")


def check_expanded_size(prompts: Sequence[Sequence[Request]], limits: RequestLimits) -> None:
    """Reject a request that is too large once each choice has its own prompt, stops and schema."""
    if len(prompts) == len(prompts[0]) == 1:
        return
    size, limit = 0, _MAX_EXPANSION * limits.max_body_size
    for sequences in prompts:
        size += len(sequences) * len(msgspec.msgpack.encode(sequences[0]))
        if size > limit:
            raise RequestTooLarge(
                f"Copied once for each choice, this request is over {format_size(limit)} "
                f"({_MAX_EXPANSION} times --dyn-max-body-size). Ask for fewer choices at once."
            )


async def encode_with_limit(
    model: ServedModel, source: Chat | Text, max_tokens: int, body_bytes: int, salt: str | None
) -> Prompt:
    """Tokenize `source`, but raise `PromptTooLong` early if it is far over `max_tokens`.

    Tokenizing a text at once takes over 100 times its size in memory, so one that may be too long
    is first counted in chunks. The result may still exceed `max_tokens` by a small factor.
    """
    if isinstance(source, Chat) and source.template is not None and model.spec.helpers:
        raise InvalidRequest(
            "chat_template works only with dyn's built-in preprocessor, and this model uses "
            "another. Start the server with --chat-template instead.",
            "chat_template",
        )
    may_be_too_long = body_bytes > max(_CHUNK_CHARS, max_tokens * _PLAUSIBLE_BYTES_PER_TOKEN)
    # A user's preprocessor may shorten a long prompt on purpose.
    if may_be_too_long and model.spec.preprocessor.code != "user":
        text, num_tokens = "".join(_iter_texts(source)), 0
        for start in range(0, len(text), _CHUNK_CHARS):
            chunk = Text(text[start : start + _CHUNK_CHARS], add_special_tokens=False)
            num_tokens += len((await model.preprocessor.encode(chunk, body_bytes, salt)).token_ids)
            if num_tokens > _ESTIMATE_MARGIN * max_tokens:
                raise PromptTooLong(num_tokens, model.context_length, or_more=True)
    return await model.preprocessor.encode(source, body_bytes, salt)


def _iter_texts(source: Chat | Text) -> Iterator[str]:
    if isinstance(source, Text):
        yield source.text
        return
    for message in source.messages:
        yield extract_text(message["content"])
        yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))
    yield from map(str, source.tools)


def _check_count(count: int, limit: int, things: str, param: str, flag: str) -> None:
    if count > limit:
        raise InvalidRequest(
            f"This request has {count} {things}, and the limit is {limit} ({flag}).", param
        )
