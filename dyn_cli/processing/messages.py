"""Brings OpenAI's messages into the shape that chat templates take."""

from typing import Any

from dyn_cli.core.errors import InvalidRequest

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def normalize(messages: list[Message]) -> list[Message]:
    return [_normalize(message, f"messages[{n}]") for n, message in enumerate(messages)]


def _normalize(message: Message, where: str) -> Message:
    role = message.get("role")
    if role == "tool" or message.get("tool_calls"):
        raise InvalidRequest(f"{where}: tool calls are not supported yet.", where)
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequest(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    given = {key: value for key, value in message.items() if value is not None}
    content = given.get("content", "" if role == "assistant" else None)
    return given | {"role": _ROLES[role], "content": _text(content, f"{where}.content")}


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} must be a string or a list of text parts.", where)
    texts = []
    for n, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise InvalidRequest(
                    f"{where}[{n}] is of type {kind!r}, and only text is supported.", where
                )
            case _:
                raise InvalidRequest(
                    f'{where}[{n}] must look like {{"type": "text", "text": "..."}}.', where
                )
    return "\n".join(texts)
