"""From the body of a Messages request to that of a chat."""

import json
import re
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.chat_builder import (
    NO_SUCH_TOOL,
    ONLY_TEXT,
    ChatBuilder,
    function_tool,
    unsupported,
)
from dyn_cli.frontend.protocols.common.fields import (
    FieldValidator,
    Json,
    Lacking,
    convert,
    picked,
    without_nulls,
)
from dyn_cli.frontend.protocols.openai.request import EXTRAS

NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
}
"""Of a chat's fields, here."""

_KEEPS_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_LACKING: Lacking = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "container": (),
    "mcp_servers": ([],),
    "context_management": ({}, {"edits": []}, _KEEPS_ALL),
}
_INERT = {"metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics"}
_INERT_IN_TOOLS = {"cache_control", "defer_loading", "eager_input_streaming"}
_TOOL_FIELDS = {"type", "name", "description", "input_schema", "input_examples", "strict"}
_TEXT = {"text": "text"}
_AS_IN_CHAT = {*EXTRAS, "model", "stream", "max_tokens"}
# Claude Code changes it on every request, so no prefix would ever be found again.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(Struct, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[Json] = []
    stop_sequences: list[str] = []
    tools: list[Json] = []
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _Output = field(default_factory=_Output)
    output_format: _Format | None = None
    chat_template_kwargs: Json = {}


_KNOWN = {*MessagesBody.__struct_fields__, *_AS_IN_CHAT, *_INERT}


def read_body(fields: Json, screen: FieldValidator) -> MessagesBody:
    screen.check(fields, _KNOWN, _LACKING, instead=NAMES | {"max_completion_tokens": "max_tokens"})
    body = convert(fields, MessagesBody)
    for name, known in (
        ("thinking", {*_Thinking.__struct_fields__, "budget_tokens"}),
        ("tool_choice", set(_ToolChoice.__struct_fields__)),
        ("output_config", set(_Output.__struct_fields__)),
    ):
        screen.check(fields.get(name), known, {"task_budget": ()}, within=name)
    for tool in body.tools:
        if "input_schema" in tool:  # any other gets a better error later
            lacking = {"allowed_callers": (["direct"],)}
            screen.check(tool, _TOOL_FIELDS | _INERT_IN_TOOLS, lacking, within="tools[]")
    return body


def to_chat(body: MessagesBody, fields: Json) -> Json:
    turns = ChatBuilder()
    _read_system(turns, body.system, "system")
    for n, message in enumerate(body.messages):
        _READERS[message.role](turns, message.content, f"messages[{n}].content")
    last = turns.messages[-1] if turns.messages else {}
    thinking = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    shape = body.output_config.format or body.output_format
    chat = {
        "messages": turns.messages,
        "continue_final_message": last.get("role") == "assistant",
        "tools": [_tool(tool, f"tools[{n}]") for n, tool in enumerate(body.tools)],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "stop": body.stop_sequences,
        "reasoning_effort": body.output_config.effort,
        "chat_template_kwargs": thinking | body.chat_template_kwargs,
        "response_format": shape and {"type": shape.type, "json_schema": {"schema": shape.schema}},
    }
    return picked(fields, _AS_IN_CHAT) | without_nulls(chat)


def _read_system(turns: ChatBuilder, content: str | list[Json], where: str) -> None:
    if texts := list(filter(None, (_BILLING.sub("", text) for text in _texts(content, where)))):
        turns.say("system", texts)


def _read_user(turns: ChatBuilder, content: str | list[Json], where: str) -> None:
    """A template wants results right after their calls, so any text comes after them."""
    texts = []
    for n, block in enumerate(_blocks(content)):
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                first, *rest = _texts(block.get("content") or "", f"{where}[{n}].content")
                turns.result(
                    call_id, [f"Error: {first}" if block.get("is_error") else first, *rest]
                )
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise unsupported(
                    block, f"{where}[{n}]", _TEXT | {"tool_result": "a tool_use_id"}, ONLY_TEXT
                )
    if texts or not content:
        turns.say("user", texts)


def _read_assistant(turns: ChatBuilder, content: str | list[Json], where: str) -> None:
    for n, block in enumerate(_blocks(content)):
        match block:
            case {"type": "text", "text": str(text)}:
                turns.say("assistant", [text])
            case {"type": "thinking", "thinking": str(text)}:
                turns.think(text)
            case {"type": "redacted_thinking"}:
                pass  # only the model that wrote it can read it
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                turns.call(call_id, name, given)
            case _:
                takes = _TEXT | {"thinking": "thinking", "tool_use": "an id, a name and an input"}
                raise unsupported(block, f"{where}[{n}]", takes)


_READERS = {"system": _read_system, "user": _read_user, "assistant": _read_assistant}


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _texts(content: object, where: str) -> list[str]:
    if not isinstance(content, str | list):
        raise InvalidRequest(f"{where} must be a string or a list of text blocks.", where)
    texts = []
    for n, block in enumerate(_blocks(content)):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "tool_reference", "tool_name": str(name)}:  # every tool is loaded anyway
                texts.append(name)
            case _:
                raise unsupported(block, f"{where}[{n}]", _TEXT, ONLY_TEXT)
    return texts


def _tool(tool: Json, where: str) -> Json:
    match tool := {"type": "custom"} | without_nulls(tool):
        case {"type": "custom", "name": str(name), "input_schema": dict(schema)}:
            description = tool.get("description")
            if examples := tool.get("input_examples"):
                listed = json.dumps(examples, ensure_ascii=False)
                description = f"{description or ''}\nExamples of its input: {listed}".lstrip()
            return function_tool(name, description, schema, tool.get("strict"))
    raise unsupported(tool, where, {"custom": "a name and an input_schema"}, NO_SUCH_TOOL)


def _tool_choice(choice: _ToolChoice) -> str | Json:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type or "auto"
    if choice.name is None:
        raise InvalidRequest("A tool_choice of type tool needs a name.", "tool_choice")
    return {"type": "function", "function": {"name": choice.name}}
