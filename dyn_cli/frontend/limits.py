"""How much of each thing a request may have."""

from collections.abc import Iterator

from dyn_cli.config.limits import Limits
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat
from dyn_cli.frontend.completion import Completion


def check_counts(completion: Completion, limits: Limits) -> None:
    for count, things, param, flag, limit in _counts(completion, limits):
        if count > limit:
            raise InvalidRequest(
                f"This request has {count} {things}, and the limit is {limit} (--dyn-max-{flag}).",
                param,
            )


def _counts(completion: Completion, limits: Limits) -> Iterator[tuple[int, str, str, str, int]]:
    yield completion.answers, "answers", "n", "n", limits.max_n
    yield len(completion.decoding.stop), "stop strings", "stop", "stops", limits.max_stops
    for chat in completion.sources:
        if isinstance(chat, Chat):
            yield len(chat.messages), "messages", "messages", "messages", limits.max_messages
            yield len(chat.tools), "tools", "tools", "tools", limits.max_tools
