"""Converts Ollama's messages and tools to the format that chat templates expect."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.attachments import find_new_user_message, read_attachment
from dyn_cli.frontend.protocols.common.chat import (
    ChatBuilder,
    FunctionTool,
    build_tool_definition,
    check_tools,
)
from dyn_cli.frontend.validation import Json


class _CalledFunction(Struct):
    """The `function` of an earlier tool call."""

    name: str
    arguments: Json | str | None = None


class _ToolCall(Struct):
    """An entry of an assistant message's `tool_calls`."""

    function: _CalledFunction
    id: str | None = None


class OllamaMessage(Struct):
    """An entry of `messages`."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    """The files in base64."""
    tool_calls: list[_ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


def read_messages(messages: Sequence[OllamaMessage]) -> list[Json]:
    builder = ChatBuilder()
    new_message = find_new_user_message([message.role for message in messages])
    unanswered: dict[str, str] = {}  # the name of each call that has no result yet, by its id
    for index, message in enumerate(messages):
        path = f"messages[{index}]"
        _check_fields_fit_role(message, path)
        images = read_images(message.images, f"{path}.images", in_history=index != new_message)
        texts = [*images, message.content or ""]
        if message.role == "tool":
            builder.add_tool_result(_take_call_id(message, unanswered, index), texts)
            continue
        if message.thinking:
            builder.add_reasoning(message.thinking)
        builder.add_message(message.role, texts)
        unanswered = {}
        for n, call in enumerate(message.tool_calls or ()):
            call_id = call.id or f"call_{index}_{n}"
            unanswered[call_id] = call.function.name
            builder.add_tool_call(call_id, call.function.name, call.function.arguments)
    return builder.finish("messages")


def read_images(images: Sequence[str] | None, path: str, *, in_history: bool = False) -> list[str]:
    """Return an attachment for each image. Ollama puts them before the text of their message."""
    return [
        read_attachment(
            {"type": "image", "source": {"data": data}}, f"{path}[{n}]", in_history=in_history
        )
        for n, data in enumerate(images or ())
    ]


def read_tools(given: Sequence[Json]) -> list[FunctionTool]:
    tools = [_read_tool(tool, f"tools[{n}]") for n, tool in enumerate(given)]
    check_tools(tools)
    return tools


def _read_tool(tool: Json, path: str) -> FunctionTool:
    match tool.get("type") or "function", tool.get("function"):
        case "function", {"name": str(name), **function}:
            description, parameters = function.get("description"), function.get("parameters")
            definition = build_tool_definition(
                name, description, parameters, function.get("strict")
            )
            return FunctionTool(name, definition, path, f"{path}.function.parameters")
    syntax = '{"type": "function", "function": {"name": "..."}}'
    raise InvalidRequest(f"{path} must look like {syntax}.", path)


def _check_fields_fit_role(message: OllamaMessage, path: str) -> None:
    is_assistant = message.role == "assistant"
    for name in ("images",) if is_assistant else ("thinking", "tool_calls"):
        if getattr(message, name):
            raise InvalidRequest(
                f"{path} has the role {message.role}, which cannot have {name}. Remove it.",
                f"{path}.{name}",
            )


def _take_call_id(result: OllamaMessage, unanswered: dict[str, str], index: int) -> str:
    """Return the call that a tool's result belongs to. Most clients give only the tool's name."""
    by_name = (call_id for call_id, name in unanswered.items() if name == result.tool_name)
    call_id = result.tool_call_id or next(by_name, None) or next(iter(unanswered), f"call_{index}")
    unanswered.pop(call_id, None)
    return call_id
