"""From the body of a Responses request to that of a chat."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct, field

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
from dyn_cli.frontend.protocols.openai.request import EXTRAS, INERT

NAMES = {
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format.json_schema": "text.format",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
    "tools[].function": "tools[]",
    "messages": "input",
    "prompt": "input",
}
"""Of a chat's fields, here."""

_STATEFUL = ("previous_response_id", "conversation")
_LACKING: Lacking = {
    "n": (1,),
    "store": (False,),
    "background": (False,),
    "truncation": ("disabled",),
    "context_management": ([],),
    "prompt": (),
    "moderation": (),
}
_AS_IN_CHAT = {*EXTRAS, "model", "stream", "parallel_tool_calls", "stop"}
_LOGPROBS = "message.output_text.logprobs"
# The others ask for more of what only hosted tools, images and encryption would bring.
_INCLUDABLE = (
    *(_LOGPROBS, "reasoning.encrypted_content", "message.input_image.image_url"),
    *("file_search_call.results", "web_search_call.results", "web_search_call.action.sources"),
    *("computer_call_output.output.image_url", "code_interpreter_call.outputs"),
)
_NESTED = {
    "text": ("format", "verbosity"),
    "reasoning": ("effort", "summary", "generate_summary"),
    "stream_options": ("include_obfuscation", "include_usage"),
}
_ITEMS = {
    "message": "a role of user, assistant, system or developer",
    "reasoning": "a content or a summary",
    "function_call": "a call_id and a name",
    "function_call_output": "a call_id",
}


class _Text(Struct):
    format: Json | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: str | None = None


class ResponsesBody(Struct, kw_only=True):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    max_output_tokens: int | None = None
    include: list[str] = []
    top_logprobs: int = 0
    metadata: dict[str, str] = {}
    stream_options: Json = {}
    max_tool_calls: int | None = None
    """It counts only hosted tools."""

    def namespaces(self) -> dict[str, tuple[str, str]]:
        """For each function in one, from its name in the prompt to its two names here."""
        return {
            _qualified(namespace, tool["name"]): (namespace, tool["name"])
            for namespace, tool in _functions(self.tools)
            if namespace
        }


_KNOWN = {*ResponsesBody.__struct_fields__, *_AS_IN_CHAT, *INERT, "client_metadata"}
_INSTEAD = {name: theirs for name, theirs in NAMES.items() if name not in _LACKING}
_INSTEAD["logprobs"] = "include"


def read_body(fields: Json, screen: FieldValidator) -> ResponsesBody:
    for name in fields.keys() & _STATEFUL:
        raise InvalidRequest(
            f"{name} is not supported: dyn stores nothing. Send the whole conversation as input.",
            name,
        )
    screen.check(fields, _KNOWN, _LACKING, instead=_INSTEAD)
    body = convert(fields, ResponsesBody)
    for name, known in _NESTED.items():
        screen.check(fields.get(name), known, within=name)
    screen.check(dict.fromkeys(body.include, True), _INCLUDABLE, within="include")
    return body


def to_chat(body: ResponsesBody, fields: Json) -> Json:
    turns = ChatBuilder()
    if body.instructions:
        turns.say("system", [body.instructions])
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for n, item in enumerate(items):
        _read_item(turns, without_nulls(item), f"input[{n}]")
    functions = list(_functions(body.tools))
    tools = [
        function_tool(
            _qualified(namespace, tool["name"]),
            *map(tool.get, ("description", "parameters", "strict")),
        )
        for namespace, tool in functions
    ]
    plain = {tool["name"] for namespace, tool in functions if not namespace}
    namespaces = {whole: n for whole, n in body.namespaces().items() if n[1] not in plain}
    chat = {
        "messages": turns.messages,
        "tools": tools,
        "tool_choice": _tool_choice(body.tool_choice, namespaces),
        "response_format": _response_format(body.text.format),
        "reasoning_effort": body.reasoning.effort,
        "verbosity": body.text.verbosity,
        "max_tokens": body.max_output_tokens,
        "logprobs": _LOGPROBS in body.include or bool(body.top_logprobs),
        "top_logprobs": body.top_logprobs,
    }
    return picked(fields, _AS_IN_CHAT) | without_nulls(chat)


def _read_item(turns: ChatBuilder, item: Json, where: str) -> None:
    match item := {"type": "message"} | item:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role}:
            turns.say(role, _texts(item.get("content"), f"{where}.content"))
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary", [])
            turns.think("\n".join(_texts(parts, f"{where}.content")))
        case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
            turns.call(call_id, _qualified(item.get("namespace"), name), item.get("arguments", ""))
        case {"type": "function_call_output", "call_id": str(call_id)}:
            turns.result(call_id, _texts(item.get("output"), f"{where}.output"))
        case _:
            raise unsupported(item, where, _ITEMS)


def _texts(content: object, where: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} must be a string or a list of text parts.", where)
    return [_text(part, f"{where}[{n}]") for n, part in enumerate(content)]


def _text(part: object, where: str) -> str:
    match part:
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise unsupported(part, where, {"input_text": "text", "output_text": "text"}, ONLY_TEXT)


def _functions(tools: list[Json]) -> Iterator[tuple[str | None, Json]]:
    """Each with its namespace, whose description goes before its own."""
    for n, tool in enumerate(tools):
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                for k, member in enumerate(members):
                    member = _function(member, f"tools[{n}].tools[{k}]")
                    texts = (str(d) for t in (tool, member) if (d := t.get("description")))
                    yield name, member | {"description": "\n".join(texts) or None}
            case _:
                yield None, _function(tool, f"tools[{n}]", namespace="a name and tools")


def _function(tool: Any, where: str, **others: str) -> Json:
    match tool:
        case {"type": "function", "name": str()}:
            return dict(tool)
    raise unsupported(tool, where, {"function": "a name beside its type", **others}, NO_SUCH_TOOL)


def _qualified(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _tool_choice(choice: object, namespaces: Mapping[str, tuple[str, str]]) -> object:
    match choice:
        case {"type": "function", "name": str(name), "namespace": str(namespace)}:
            return {"type": "function", "function": {"name": _qualified(namespace, name)}}
        case {"type": "function", "name": name}:
            meant = [whole for whole, (_, bare) in namespaces.items() if bare == name]
            return {"type": "function", "function": {"name": meant[0] if len(meant) == 1 else name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_tool_choice(tool, namespaces) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case dict():
            raise unsupported(
                choice, "tool_choice", {"function": "a name", "allowed_tools": "a mode and tools"}
            )
    return choice


def _response_format(given: Json | None) -> Json | None:
    if given and given.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": given}
    return given
