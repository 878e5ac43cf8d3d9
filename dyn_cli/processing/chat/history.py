"""Reshapes a conversation until a chat template renders all of it.

A client sends its whole history with every turn, so rejecting anything in that history would end
the conversation for good. The conversation is first tried as it is. Only if the template fails, or
drops a message, do ever stricter forms follow. All of them are in OpenAI's format, so an engine's
preprocessor takes them too.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import Generic, TypeVar

from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat
from dyn_cli.processing.chat.normalize import (
    Message,
    extract_text,
    is_system,
    merge_system_messages,
    move_system_into_user_message,
    write_tool_turns_as_text,
)
from dyn_cli.processing.chat.tool_results import are_results_paired, order_results, pair_results
from dyn_cli.processing.chat.tool_schemas import Tool, iter_simpler_tools

Rendered = TypeVar("Rendered")

# These stand in for a turn that a template demands and the conversation lacks. Some templates
# reject an empty one.
_USER_FILLER = {"role": "user", "content": "Go ahead."}
_ASSISTANT_FILLER = {"role": "assistant", "content": "OK."}
_SENTINEL = re.compile(r"PROBE_\d+_TEXT")


@dataclass(frozen=True, slots=True)
class HistoryReshaper(Generic[Rendered]):
    """Renders any conversation, given a function that renders only those that a template likes."""

    render_as_given: Callable[[Chat], Rendered]
    """Returns a chat's prompt, as text or as tokens, or raises `InvalidRequest`."""
    read_text: Callable[[Rendered], str]

    def render(self, chat: Chat) -> Rendered:
        """Render the first form of `chat` that works. If none does, raise the first one's error."""
        try:
            return self._render_messages(chat)
        except InvalidRequest:
            tools = self._simplify_tools(chat)
            if tools == chat.tools:
                raise
        return self._render_messages(replace(chat, tools=tools))

    def _render_messages(self, chat: Chat) -> Rendered:
        is_paired = are_results_paired(chat.messages)
        messages = chat.messages if is_paired else order_results(chat.messages)
        # Templates reject repeated roles openly. What they drop in silence is a result that they
        # cannot place, or a first message that they take for the user's.
        may_lose_text = not ((is_paired or are_results_paired(messages)) and _user_begins(messages))
        errors: list[InvalidRequest] = []
        incomplete: list[Rendered] = []
        for form in _iter_forms(messages):
            candidate = replace(chat, messages=form)
            try:
                rendered = self.render_as_given(candidate)
            except InvalidRequest as error:
                errors.append(error)
                continue
            if not (may_lose_text and self._loses_text(candidate)):
                return rendered
            incomplete.append(rendered)
        if incomplete:
            return incomplete[0]
        raise errors[0]

    def _loses_text(self, chat: Chat) -> bool:
        """Render sentinels in place of the texts, which a template may trim or escape."""
        sentinels: list[str] = []

        def add_sentinel() -> str:
            sentinels.append(f"PROBE_{len(sentinels)}_TEXT")
            return sentinels[-1]

        def mark(message: Message) -> Message:
            calls = [
                call
                | {"function": call["function"] | {"arguments": json.dumps({"a": add_sentinel()})}}
                for call in message.get("tool_calls", ())
            ]
            if calls:
                return message | {"tool_calls": calls}
            return message | {"content": add_sentinel()} if message["content"] else message

        try:
            rendered = self.render_as_given(replace(chat, messages=list(map(mark, chat.messages))))
        except InvalidRequest:
            return False
        return not set(_SENTINEL.findall(self.read_text(rendered))).issuperset(sentinels)

    def _simplify_tools(self, chat: Chat) -> list[Tool]:
        """Return the tools, with each one that the template fails on in a form that it takes."""
        question = replace(
            chat, messages=[_USER_FILLER], add_generation_prompt=True, continue_final_message=False
        )

        def find_usable_form(tool: Tool) -> Tool:
            for form in chain([tool], iter_simpler_tools(tool)):
                with suppress(InvalidRequest):
                    self.render_as_given(replace(question, tools=[form]))
                    return form
            return tool

        return list(map(find_usable_form, chat.tools))


def _user_begins(messages: list[Message]) -> bool:
    return next((m["role"] for m in messages if not is_system(m)), "user") == "user"


def _iter_forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the messages, and then each stricter form of them that differs from the one before."""
    yield messages
    steps: list[Callable[[list[Message]], list[Message]]] = [
        pair_results,
        _alternate_roles,
        _reply_to_results,
        lambda form: _alternate_roles(write_tool_turns_as_text(form)),
        lambda form: move_system_into_user_message(form, use_last=False),
    ]
    for step in steps:
        stricter = step(messages)
        if stricter != messages:
            messages = stricter
            yield messages


def _alternate_roles(messages: list[Message]) -> list[Message]:
    """Begin with the user, and join the messages that follow one another in the same role."""
    messages = [_keep_reasoning(message) for message in messages if not _is_empty_reply(message)]
    alternating: list[Message] = []
    for role, group in groupby(merge_system_messages(messages), itemgetter("role")):
        run = list(group)
        alternating += run if role == "tool" else [_join_messages(run)]
    start = 1 if alternating and is_system(alternating[0]) else 0
    if len(alternating) == start or alternating[start]["role"] != "user":
        alternating.insert(start, _USER_FILLER)
    return alternating


def _reply_to_results(messages: list[Message]) -> list[Message]:
    """Put an assistant message between a tool result and a user message that follows it."""
    replied = messages[:1]
    for previous, message in pairwise(messages):
        if (previous["role"], message["role"]) == ("tool", "user"):
            replied.append(_ASSISTANT_FILLER)
        replied.append(message)
    return replied


def _is_empty_reply(message: Message) -> bool:
    has_more = message.get("tool_calls") or message.get("reasoning_content")
    return message["role"] == "assistant" and not (has_more or extract_text(message["content"]))


def _keep_reasoning(message: Message) -> Message:
    """Make the reasoning the content of a reply that was cut off before it had any."""
    if message["role"] != "assistant" or message["content"] or message.get("tool_calls"):
        return message
    return {"role": "assistant", "content": message["reasoning_content"]}


def _join_messages(run: list[Message]) -> Message:
    """Join messages of one role. Only the last can have calls, since results follow those."""
    if len(run) == 1:
        return run[0]
    content = "\n\n".join(filter(None, (extract_text(message["content"]) for message in run)))
    reasoning = "\n\n".join(filter(None, (message.get("reasoning_content") for message in run)))
    return run[-1] | {"content": content} | ({"reasoning_content": reasoning} if reasoning else {})
