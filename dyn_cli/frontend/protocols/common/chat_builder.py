"""Builds OpenAI's chat messages, for the dialects that send a turn in several pieces."""

from collections.abc import Mapping

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.fields import Json, without_nulls

ONLY_TEXT = "Send text in place of images, audio and files."
NO_SUCH_TOOL = "Turn that tool off in the client, or offer it as a function that the client runs."


class ChatBuilder:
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


def unsupported(
    piece: object, where: str, takes: Mapping[str, str], fix: str = ""
) -> InvalidRequest:
    """`takes` has the types that may stand there, each with what it needs."""
    kind = piece.get("type") if isinstance(piece, dict) else None
    if isinstance(kind, str) and kind in takes:
        return InvalidRequest(f"{where}, of type {kind}, needs {takes[kind]}.", where)
    found = f"is of type {kind!r}" if kind else "has no type"
    return InvalidRequest(
        f"{where} {found}, and dyn takes only {', '.join(takes)} there. {fix}".rstrip(), where
    )


def _content(texts: list[str]) -> str | list[Json]:
    return texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts]
