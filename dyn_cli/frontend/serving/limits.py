"""The limits on a request's size, which keep one client from exhausting a frontend's memory."""

from collections.abc import Sequence

import msgspec

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import RequestTooLarge
from dyn_cli.core.processing import Chat
from dyn_cli.core.sizes import format_size
from dyn_cli.frontend.serving.request import GenerationRequest, PreparedSequence
from dyn_cli.frontend.validation import FieldNames, check_count

_MAX_EXPANSION = 4  # times --dyn-max-body-size
_BYTES_PER_TOKEN = 3  # what a typical id takes in msgpack


def check_counts(request: GenerationRequest, limits: RequestLimits) -> None:
    """Reject a request with too many choices, stop strings, messages or tools."""
    names = request.field_names
    check_count(request.num_sequences, limits.max_n, "choices", "n", "--dyn-max-n")
    num_stops = len(request.decoding.stop)
    check_count(num_stops, limits.max_stops, "stop strings", names["stop"], "--dyn-max-stops")
    for source in request.sources:
        if isinstance(source, Chat):
            check_chat_counts(source, limits, names)


def check_chat_counts(chat: Chat, limits: RequestLimits, names: FieldNames) -> None:
    num_messages, param = len(chat.messages), names["messages"]
    check_count(num_messages, limits.max_messages, "messages", param, "--dyn-max-messages")
    num_tools = len(chat.tools) + len(chat.deferred_tools)
    check_count(num_tools, limits.max_tools, "tools", "tools", "--dyn-max-tools")


def check_expanded_size(
    prompts: Sequence[Sequence[PreparedSequence]], limits: RequestLimits
) -> None:
    """Reject a request that is too large once each choice has its own prompt, stops and schema."""
    if len(prompts) == len(prompts[0]) == 1:
        return
    size, limit = 0, _MAX_EXPANSION * limits.max_body_size
    for sequences in prompts:
        request, prompt_ids = sequences[0].request, sequences[0].prompt_ids
        request_bytes = len(msgspec.msgpack.encode(request)) + _BYTES_PER_TOKEN * len(prompt_ids)
        size += len(sequences) * request_bytes
        if size > limit:
            raise RequestTooLarge(
                f"Copied once for each choice, this request is over {format_size(limit)} "
                f"({_MAX_EXPANSION} times --dyn-max-body-size). Ask for fewer choices at once."
            )
