"""Checks the messages and tools of a chat request, so that every preprocessor gets sound ones."""

import json
from collections.abc import Sequence

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.fields import Json, without_nulls

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_messages(messages: Sequence[Json]) -> list[Json]:
    return [_message(message, f"messages[{n}]") for n, message in enumerate(messages)]


def read_tools(tools: Sequence[Json]) -> list[Json]:
    names = set()
    for n, tool in enumerate(tools):
        where = f"tools[{n}]"
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                if name in names:
                    raise InvalidRequest(f"Two tools are named {name!r}. Rename one.", where)
                names.add(name)
                if not isinstance(function.get("parameters") or {}, dict):
                    path = f"{where}.function.parameters"
                    raise InvalidRequest(f"{path} must be an object.", path)
            case _:
                shape = '{"type": "function", "function": {"name": "..."}}'
                raise InvalidRequest(f"{where} must look like {shape}.", where)
    return list(tools)


def check_portable(value: object, where: str) -> None:
    """JSON allows what msgpack cannot carry to another process."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_portable(item, where)
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise InvalidRequest(f"{where} has an integer of more than 64 bits.", where)


def _message(given: Json, where: str) -> Json:
    message = without_nulls(given)
    role = message.get("role")
    if role not in _ROLES:
        raise InvalidRequest(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    for unsupported in message.keys() & {"function_call", "audio"}:
        raise InvalidRequest(f"{where}.{unsupported} is not supported.", f"{where}.{unsupported}")
    for key in message.keys() & {"reasoning", "reasoning_content", "tool_call_id", "refusal"}:
        if not isinstance(message[key], str):
            raise InvalidRequest(f"{where}.{key} must be a string.", f"{where}.{key}")

    silence = message.get("refusal", "") if role == "assistant" else None
    message["content"] = _content(message.get("content", silence), f"{where}.content")
    if reasoning := message.pop("reasoning", None):
        message["reasoning_content"] = message.get("reasoning_content") or reasoning
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list):
            raise InvalidRequest(f"{where}.tool_calls must be an assistant's list.", where)
        message["tool_calls"] = [
            _call(c, n, f"{where}.tool_calls[{n}]") for n, c in enumerate(calls)
        ]
    return message


def _content(content: object, where: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} must be a string or a list of text parts.", where)
    parts = []
    for n, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": str(kind)} if kind != "text":
                raise InvalidRequest(
                    f"{where}[{n}] is of type {kind!r}. Images, audio and files are not "
                    "supported, only text.",
                    where,
                )
            case _:
                raise InvalidRequest(
                    f'{where}[{n}] must look like {{"type": "text", "text": "..."}}.', where
                )
    return parts or ""


def _call(call: object, number: int, where: str) -> Json:
    match call:
        case {"function": {"name": str(name)} as function, **rest}:
            arguments = function.get("arguments") or "{}"
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            return {
                "id": str(rest.get("id") or f"call_{number}"),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    raise InvalidRequest(f"{where} must have a function with a name.", where)
