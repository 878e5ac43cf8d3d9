"""How much of each thing a request may have."""

from collections.abc import Sequence

import msgspec

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import InvalidRequest, RequestTooLarge
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import Request
from dyn_cli.core.sizes import format_size
from dyn_cli.frontend.serving.request import GenerationRequest

_COPIED_BODIES = 4


def check_counts(completion: GenerationRequest, limits: RequestLimits) -> None:
    _check(completion.answers, limits.max_n, "answers", "n", flag="n")
    _check(len(completion.decoding.stop), limits.max_stops, "stop strings", "stop", flag="stops")
    for source in completion.sources:
        check_source(source, limits)


def check_source(source: Chat | Text | Prompt, limits: RequestLimits) -> None:
    if isinstance(source, Chat):
        _check(len(source.messages), limits.max_messages, "messages", "messages", flag="messages")
        _check(len(source.tools), limits.max_tools, "tools", "tools", flag="tools")


def check_copies(prompts: Sequence[Sequence[Request]], limits: RequestLimits) -> None:
    """Each answer goes to its worker with a copy of the prompt, the stops and the schema."""
    if len(prompts) == len(prompts[0]) == 1:
        return
    size, limit = 0, _COPIED_BODIES * limits.max_body_size
    for answers in prompts:
        if (size := size + len(answers) * len(msgspec.msgpack.encode(answers[0]))) > limit:
            raise RequestTooLarge(
                f"With a copy for each answer, this request is over {format_size(limit)}, which is "
                f"{_COPIED_BODIES} times --dyn-max-body-size. Ask for fewer answers at once."
            )


def _check(count: int, limit: int, things: str, param: str, *, flag: str) -> None:
    if count > limit:
        raise InvalidRequest(
            f"This request has {count} {things}, and the limit is {limit} (--dyn-max-{flag}).",
            param,
        )
