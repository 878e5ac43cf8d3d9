"""Turns the `system` and `messages` of a Messages request into the messages of a `Chat`."""

import json
import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from dyn_cli.frontend.protocols.common.attachments import (
    ATTACHMENT_KINDS,
    build_omission_note,
    find_new_user_message,
    read_attachment,
)
from dyn_cli.frontend.protocols.common.chat import ChatBuilder, read_content, read_content_part
from dyn_cli.frontend.validation import Json

_TEXT_BLOCKS = {"text": "text"}
# dyn puts every tool into the prompt, so a reference to one needs only its name.
_RESULT_BLOCKS = _TEXT_BLOCKS | {"tool_reference": "tool_name"}
_USER_BLOCKS = {"tool_result": "a tool_use_id"}
_ASSISTANT_BLOCKS = {"thinking": "a string in thinking", "tool_use": "an id, a name and an input"}
# Claude Code changes this line in every request, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class InputMessage(Struct):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


def read_conversation(system: str | list[Json], messages: Sequence[InputMessage]) -> list[Json]:
    """Return the conversation in OpenAI's message format."""
    reader = _ConversationReader()
    reader.add_system_content(system, "system")
    roles = [_get_chat_role(message) for message in messages]
    # A final assistant message is the start of the reply, so the message before it is still new.
    new_message = find_new_user_message(roles[:-1] if roles[-1] == "assistant" else roles)
    for n, message in enumerate(messages):
        content, path = message.content, f"messages[{n}].content"
        if message.role == "system":
            reader.add_system_content(content, path)
        elif message.role == "user":
            reader.add_user_content(content, path, in_history=n != new_message)
        else:
            reader.add_assistant_content(content, path)
    return reader.builder.finish("messages")


class _ConversationReader:
    """Adds the content blocks of each message to a `ChatBuilder`."""

    def __init__(self) -> None:
        self.builder = ChatBuilder()

    def add_system_content(self, content: str | list[Json], path: str) -> None:
        texts = read_content(content, path, _RESULT_BLOCKS, in_history=True)
        texts = list(filter(None, (_BILLING_HEADER.sub("", text) for text in texts)))
        if texts:
            self.builder.add_message("system", texts)

    def add_user_content(self, content: str | list[Json], path: str, *, in_history: bool) -> None:
        """Add tool results first and text last, as templates expect results right after calls."""
        texts = []
        for n, block in enumerate(_list_blocks(content)):
            match block:
                case {"type": "tool_result", "tool_use_id": str()}:
                    self._add_tool_result(block, f"{path}[{n}]")
                case _:
                    texts.append(_read_block(block, f"{path}[{n}]", in_history=in_history))
        if texts or not content:
            self.builder.add_message("user", texts)

    def add_assistant_content(self, content: str | list[Json], path: str) -> None:
        for n, block in enumerate(_list_blocks(content)):
            self._add_assistant_block(block, f"{path}[{n}]")

    def _add_assistant_block(self, block: Json, path: str) -> None:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                self.builder.add_reasoning(text)
            case {"type": "redacted_thinking" | "fallback" | "mcp_tool_listing"}:
                pass  # these mean something only to the server that wrote them
            case {"type": "compaction"}:
                if isinstance(block.get("content"), str):  # it is null if the compaction failed
                    self.builder.replace_history(block["content"])
            case {
                "type": "tool_use" | "server_tool_use" | "mcp_tool_use",
                "id": str(call_id),
                "name": str(name),
                "input": dict(arguments),
            }:
                self.builder.add_tool_call(call_id, name, arguments)
            case {"tool_use_id": str()}:  # the result of a tool that another server ran
                self._add_tool_result(block, path)
            case _:
                text = read_content_part(
                    block, path, _TEXT_BLOCKS, _ASSISTANT_BLOCKS, in_history=True
                )
                self.builder.add_message("assistant", [text])

    def _add_tool_result(self, block: Json, path: str) -> None:
        content = block.get("content") or ""
        blocks = content if isinstance(content, list) else [content]
        texts = [_read_result_block(b, f"{path}.content[{n}]") for n, b in enumerate(blocks)]
        if block.get("is_error") or block.get("status") == "failed":
            texts[0] = f"Error: {texts[0]}"
        self.builder.add_tool_result(block["tool_use_id"], texts)


def _get_chat_role(message: InputMessage) -> str:
    has_result = any(block.get("type") == "tool_result" for block in _list_blocks(message.content))
    return "tool" if has_result else message.role


def _list_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _read_block(block: object, path: str, *, in_history: bool) -> str:
    """Return the text of a block that may be in a user's message or in a tool result."""
    match block:
        case {"type": "search_result", "title": str(title), "source": str(source), **rest}:
            content = rest.get("content", [])
            texts = read_content(content, f"{path}.content", _TEXT_BLOCKS, in_history=in_history)
            return "\n".join([title, source, *texts])
    return read_content_part(block, path, _RESULT_BLOCKS, _USER_BLOCKS, in_history=in_history)


def _read_result_block(block: object, path: str) -> str:
    """Return the text of a part of a tool result. Structured results are written as JSON."""
    match block:
        case str():
            return block
        case {"type": str(kind)} if kind not in (*_RESULT_BLOCKS, "search_result"):
            readable = _drop_unreadable(block, path)
            if isinstance(readable, str):
                return readable
            return json.dumps(readable, ensure_ascii=False)
    return _read_block(block, path, in_history=True)


def _drop_unreadable(value: object, path: str) -> object:
    """Return a structured result without its encrypted fields, and with attachments as text."""
    match value:
        case {"type": str(kind)} if kind in ATTACHMENT_KINDS:
            return read_attachment(dict(value), path, in_history=True)
        case {"file_type": "image" | "pdf" as file_type}:  # its content is in base64
            return build_omission_note(file_type)
        case dict():
            return {
                key: _drop_unreadable(item, path)
                for key, item in value.items()
                if not key.startswith(("encrypted_", "cache_control"))
            }
        case list():
            return [_drop_unreadable(item, path) for item in value]
    return value
