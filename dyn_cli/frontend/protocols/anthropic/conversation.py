"""Turns the `system` and `messages` of a Messages request into the messages of a `Chat`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Literal, cast

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.anthropic.signature import decode_signature
from dyn_cli.frontend.protocols.anthropic.tools import read_tool
from dyn_cli.frontend.protocols.common.attachments import (
    ATTACHMENT_KINDS,
    MediaAttachment,
    build_omission_note,
    find_new_user_message,
    read_attachment,
)
from dyn_cli.frontend.protocols.common.chat import (
    ChatBuilder,
    check_tools,
    read_content,
    read_content_part,
)
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.common.tool_set import ToolSet
from dyn_cli.frontend.validation import Json, convert_fields

_TEXT_BLOCKS = {"text": "text"}
_USER_BLOCKS = {"tool_result": "a tool_use_id", "tool_reference": "a tool_name"}
_TOOL_CHANGE_BLOCKS = dict.fromkeys(("tool_addition", "tool_removal"), "a tool")
_ASSISTANT_BLOCKS = {"thinking": "a string in thinking", "tool_use": "an id, a name and an input"}
# Claude Code changes this line in every request, which would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _TurnOutputConfig(Struct, forbid_unknown_fields=True):
    """The `output_config` of a system message."""

    effort: str | None = None


class InputMessage(Struct):
    """An entry of `messages`. Only a system message has the last two fields."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Json] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnOutputConfig | None = None


def read_conversation(
    system: str | list[Json],
    messages: Sequence[InputMessage],
    tools: ToolSet,
    validator: FieldValidator,
) -> list[Json]:
    """Return the conversation in OpenAI's message format, and apply its changes to `tools`."""
    reader = _ConversationReader(tools, validator)
    reader.add_system_content(system, "system")
    roles = [_get_chat_role(message) for message in messages]
    # A final assistant message is the start of the reply, so the message before it is still new.
    new_message = find_new_user_message(roles[:-1] if roles[-1] == "assistant" else roles)
    last_user_message = max((n for n, m in enumerate(messages) if m.role == "user"), default=0)
    for n, message in enumerate(messages):
        content, path = _get_content(message, f"messages[{n}]"), f"messages[{n}].content"
        if message.role == "system":
            is_cleared = message.clear_at == "next_user_message" and n < last_user_message
            reader.add_system_content(content, path, is_cleared=is_cleared)
        elif message.role == "user":
            reader.add_user_content(content, path, in_history=n != new_message)
        else:
            reader.add_assistant_content(content, path)
    return reader.builder.finish("messages")


def ends_with_tool_result(messages: Sequence[InputMessage]) -> bool:
    roles = (_get_chat_role(message) for message in reversed(messages))
    return next((role for role in roles if role != "system"), None) == "tool"


class _ConversationReader:
    """Adds the content blocks of each message to a `ChatBuilder`."""

    def __init__(self, tools: ToolSet, validator: FieldValidator) -> None:
        self.builder = ChatBuilder()
        self._tools = tools
        self._validator = validator

    def add_system_content(
        self, content: str | list[Json], path: str, *, is_cleared: bool = False
    ) -> None:
        """Add a system message. If it `is_cleared`, only its changes to the tools remain."""
        texts = []
        for n, block in enumerate(_list_blocks(content)):
            match block:
                case {"type": "tool_addition" | "tool_removal", "tool": dict()}:
                    texts.append(self._change_tools(block, f"{path}[{n}]"))
                case _ if not is_cleared:
                    text = self._read_block(block, f"{path}[{n}]", _TOOL_CHANGE_BLOCKS)
                    texts.append(_BILLING_HEADER.sub("", text))
        if any(texts):
            self.builder.add_message("system", list(filter(None, texts)))

    def add_user_content(self, content: str | list[Json], path: str, *, in_history: bool) -> None:
        """Add tool results first and text last, as templates expect results right after calls."""
        texts = []
        for n, block in enumerate(_list_blocks(content)):
            match block:
                case {"type": "tool_result", "tool_use_id": str()}:
                    self._add_tool_result(block, f"{path}[{n}]")
                case _:
                    if not in_history:
                        _reject_citations(block, f"{path}[{n}]")
                    texts.append(self._read_block(block, f"{path}[{n}]", in_history=in_history))
        if texts or not content:
            self.builder.add_message("user", texts)

    def add_assistant_content(self, content: str | list[Json], path: str) -> None:
        for n, block in enumerate(_list_blocks(content)):
            self._add_assistant_block(block, f"{path}[{n}]")

    def _add_assistant_block(self, block: Json, path: str) -> None:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                self.builder.add_reasoning(text or decode_signature(str(block.get("signature"))))
            case {"type": "redacted_thinking" | "fallback" | "mcp_tool_listing"}:
                pass  # these mean something only to the server that wrote them
            case {"type": "compaction"}:
                if isinstance(block.get("content"), str):  # it is null if the compaction failed
                    self._apply_compaction(block, path)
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
        texts = [self._read_result(b, f"{path}.content[{n}]") for n, b in enumerate(blocks)]
        if block.get("is_error") or block.get("status") == "failed":
            is_media = isinstance(texts[0], MediaAttachment)
            texts[:1] = ["Error: ", texts[0]] if is_media else [f"Error: {texts[0]}"]
        self.builder.add_tool_result(block["tool_use_id"], texts)

    def _read_result(self, block: object, path: str) -> str:
        """Return the text of a part of a tool result. Structured results are written as JSON."""
        match block:
            case str():
                return block
            case {"type": "tool_search_tool_search_result", "tool_references": list(references)}:
                return "\n".join(self._read_block(item, path) for item in references)
            case {"type": str(kind)} if kind not in ("text", "tool_reference", "search_result"):
                if kind in ATTACHMENT_KINDS:
                    return read_attachment(cast(Json, block), path, in_history=True)
                readable = _drop_unreadable(block, path)
                if isinstance(readable, str):
                    return readable
                return json.dumps(readable, ensure_ascii=False)
        return self._read_block(block, path)

    def _read_block(
        self,
        block: object,
        path: str,
        other_types: Mapping[str, str] = _USER_BLOCKS,
        *,
        in_history: bool = True,
    ) -> str:
        """Return the text of a block that is not the assistant's."""
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return self._tools.load(name)
            case {"type": "search_result", "title": str(title), "source": str(source), **rest}:
                content, path = rest.get("content", []), f"{path}.content"
                texts = read_content(content, path, _TEXT_BLOCKS, in_history=in_history)
                return "\n".join([title, source, *texts])
        return read_content_part(block, path, _TEXT_BLOCKS, other_types, in_history=in_history)

    def _apply_compaction(self, block: Json, path: str) -> None:
        self.builder.replace_history(block["content"])
        self._tools.reset()
        changes = convert_fields(block.get("tool_changes") or [], list[Json], within=path)
        self.add_system_content(changes, f"{path}.tool_changes")

    def _change_tools(self, block: Json, path: str) -> str:
        """Apply a `tool_addition` or `tool_removal`, and return the text that announces it."""
        match block["type"], block["tool"]:
            case "tool_removal", {"type": "tool_reference", "name": str(name)}:
                return self._tools.remove(name)
            case "tool_addition", {"type": "tool_reference", "name": str(name)}:
                return self._tools.load(name)
            case "tool_addition", {"type": "tool_definition", "definition": dict(definition)}:
                tool = read_tool(definition, f"{path}.tool.definition", self._validator)
                if tool is None:
                    return ""
                check_tools([tool])
                return self._tools.define(tool)
            case _, {"type": "mcp_tool_reference" | "mcp_toolset_reference"}:
                self._validator.report_unhonored("dyn connects to no MCP servers", f"{path}.tool")
                return ""
        raise InvalidRequest(
            f"{path}.tool must be a tool_reference with a name or, in a tool_addition, a "
            "tool_definition with a definition.",
            f"{path}.tool",
        )


def _get_content(message: InputMessage, path: str) -> str | list[Json]:
    """Return a message's content, after checking that its fields suit its role."""
    if message.role != "system" and (message.clear_at or message.output_config):
        name = "clear_at" if message.clear_at else "output_config"
        raise InvalidRequest(
            f"{path}.{name} is allowed only in a system message.", f"{path}.{name}"
        )
    if message.content is None and not message.output_config:
        raise InvalidRequest(f"{path} needs a content.", path)
    return "" if message.content is None else message.content


def _get_chat_role(message: InputMessage) -> str:
    blocks = message.content if isinstance(message.content, list) else ()
    return "tool" if any(block.get("type") == "tool_result" for block in blocks) else message.role


def _list_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _reject_citations(block: Json, path: str) -> None:
    match block:
        case {"citations": {"enabled": True}}:
            path = f"{path}.citations"
            raise InvalidRequest(f"{path} is not supported. Remove it from the request.", path)


def _drop_unreadable(value: object, path: str) -> object:
    """Return a structured result without its encrypted fields, and with attachments as text."""
    match value:
        case {"type": str(kind)} if kind in ATTACHMENT_KINDS:
            return read_attachment(cast(Json, value), path, in_history=True)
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
