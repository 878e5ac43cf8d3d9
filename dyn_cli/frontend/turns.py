"""Builds OpenAI's chat messages, for the dialects that send a turn in several pieces."""

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.fields import Json, without_nulls


class Turns:
    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, texts: list[str]) -> None:
        if role == "assistant":
            turn = self._assistant()
            turn["content"] += "".join(texts)
        else:
            self.messages.append({"role": role, "content": _content(texts)})

    def think(self, text: str) -> None:
        turn = self._assistant()
        turn["reasoning_content"] = turn.get("reasoning_content", "") + text

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._assistant().setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, texts: list[str]) -> None:
        self.messages.append({"role": "tool", "content": _content(texts), "tool_call_id": call_id})

    def _assistant(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


def function_tool(name: str, description: object, parameters: object, strict: object) -> Json:
    """In the order that chat clients use, since it shows in the prompt."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": without_nulls(function | {"strict": strict or None})}


def unsupported(piece: object, where: str, expected: str) -> InvalidRequest:
    kind = piece.get("type") if isinstance(piece, dict) else None
    found = f"This one, of type {kind!r}, is malformed or not supported. " if kind else ""
    return InvalidRequest(f"{where} must be {expected}. {found}".rstrip(), where)


def _content(texts: list[str]) -> str | list[Json]:
    return texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts]
