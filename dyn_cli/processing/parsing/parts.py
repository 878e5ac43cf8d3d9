"""Where scanners put what they find."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dyn_cli.core.request import Delta, FinishReason, ToolCallDelta
from dyn_cli.processing.parsing.reader import Malformed, Reader, Scan, Sink

_NAME = re.compile(r"[\w.:/-]*")


class Parts:
    """The pieces of an answer since the last delta."""

    def __init__(self) -> None:
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[ToolCallDelta] = []
        self.calls_begun = 0
        self.calls_completed = 0

    def take(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        # Clients run every call of such an answer, so none may be broken.
        if finish == "stop" and 0 < self.calls_completed == self.calls_begun:
            finish = "tool_calls"
        delta = Delta(token_ids, "".join(self.content), finish, "".join(self.reasoning), self.calls)
        self.content.clear()
        self.reasoning.clear()
        self.calls = []
        return delta


class Trimmed:
    """Passes text on without its outer `characters`, holding them until more text follows."""

    def __init__(self, sink: Sink, characters: str | None = None, *, left: bool = True) -> None:
        self._sink = sink
        self._characters = characters
        self._trims_left = left
        self._started = False
        self._held: list[str] = []

    def __call__(self, text: str) -> None:
        if self._trims_left and not self._started:
            text = text.lstrip(self._characters)
        if body := text.rstrip(self._characters):
            self.flush()
            self._sink(body)
            self._started = True
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        self._sink("".join(self._held))
        self._held.clear()

    def drop_held(self) -> None:
        self._held.clear()
        self._trims_left = True


class Call:
    """One tool call. Nothing is sent before `begin`, so until then it can still become content."""

    def __init__(self, parts: Parts, tools: Sequence[Mapping[str, Any]], *, marked: bool) -> None:
        self._parts = parts
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._marked = marked
        self._index = parts.calls_begun
        self._keys = 0
        self.name = ""
        self.begun = False

    @property
    def schema(self) -> Mapping[str, Any]:
        return self._functions.get(self.name, {}).get("parameters") or {}

    def read_name(self, reader: Reader) -> Scan[None]:
        yield from reader.space()
        self.set_name((yield from reader.word(_NAME)))

    def set_name(self, name: object) -> None:
        """Without a marker, only an offered tool's name tells a call from ordinary text."""
        if not isinstance(name, str):
            raise Malformed
        if not (name in self._functions or (self._marked and name and _NAME.fullmatch(name))):
            raise Malformed
        self.name = name

    def begin(self) -> None:
        if not self.begun:
            self.begun = True
            self._parts.calls_begun += 1
            self._parts.calls.append(ToolCallDelta(self._index, self.name))

    def write(self, text: str) -> None:
        """More of the arguments' JSON."""
        self.begin()
        calls = self._parts.calls
        if calls and calls[-1].index == self._index:
            calls[-1].arguments += text
        elif text:
            calls.append(ToolCallDelta(self._index, None, text))

    def write_key(self, quoted_key: str) -> None:
        self.write(f"{', ' if self._keys else '{'}{quoted_key}: ")
        self._keys += 1

    def close_keys(self) -> None:
        self.write("}" if self._keys else "{}")

    def complete(self) -> None:
        self._parts.calls_completed += 1
