"""Where scanners put what they find."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dyn_cli.core.request import Delta, FinishReason, ToolCallDelta
from dyn_cli.processing.parsers.reader import MalformedOutput, Reader, Scan, TextSink
from dyn_cli.processing.parsers.values import load_json

_NAME = re.compile(r"[\w.:/-]*")


class DeltaBuilder:
    """The pieces of an answer since the last delta."""

    def __init__(self) -> None:
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self._calls: list[ToolCallDelta] = []
        self._arguments: list[list[str]] = []  # of every call since the answer began

    def begin_call(self, name: str) -> None:
        self._calls.append(ToolCallDelta(len(self._arguments), name))
        self._arguments.append([])

    def add_arguments(self, text: str, index: int = -1) -> None:
        if not (text and self._arguments):
            return
        index %= len(self._arguments)
        self._arguments[index].append(text)
        if self._calls and self._calls[-1].index == index:
            self._calls[-1].arguments += text
        else:
            self._calls.append(ToolCallDelta(index, None, text))

    def take(
        self, token_ids: list[int], finish: FinishReason | None, stop_string: str | None = None
    ) -> Delta:
        finish = "stop" if stop_string else finish
        if finish == "stop" and self._arguments:
            for index in [n for n, pieces in enumerate(self._arguments) if not pieces]:
                self.add_arguments("{}", index)
            # Clients run every call of such an answer, so none may be broken.
            if all(map(_is_whole, self._arguments)):
                finish = "tool_calls"
        calls, self._calls = self._calls, []
        delta = Delta(
            token_ids, "".join(self.content), finish, "".join(self.reasoning), calls, stop_string
        )
        self.content.clear()
        self.reasoning.clear()
        return delta


def _is_whole(arguments: list[str]) -> bool:
    try:
        return isinstance(load_json("".join(arguments)), dict)
    except MalformedOutput:
        return False


class Trimmed:
    """Passes text on without its outer `characters`, holding them until more text follows."""

    def __init__(self, sink: TextSink, characters: str | None = None, *, left: bool = True) -> None:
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
    """One tool call. Nothing is sent before `write`, so until then it can still become content."""

    def __init__(
        self, parts: DeltaBuilder, tools: Sequence[Mapping[str, Any]], *, marked: bool
    ) -> None:
        self._parts = parts
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._marked = marked
        self._keys = 0
        self.name = ""
        self.begun = False
        self.leftover = ""
        """Text after a whole call that was read as its markup, and is none."""

    @property
    def schema(self) -> Mapping[str, Any]:
        return self._functions.get(self.name, {}).get("parameters") or {}

    def read_name(self, reader: Reader) -> Scan[None]:
        yield from reader.space()
        self.set_name((yield from reader.word(_NAME)))

    def set_name(self, name: object) -> None:
        """Without a marker, only an offered tool's name tells a call from ordinary text."""
        if not isinstance(name, str):
            raise MalformedOutput
        if not (name in self._functions or (self._marked and name and _NAME.fullmatch(name))):
            raise MalformedOutput
        self.name = name

    def write(self, text: str) -> None:
        """More of the arguments' JSON."""
        if not self.begun:
            self.begun = True
            self._parts.begin_call(self.name)
        self._parts.add_arguments(text)

    def write_key(self, quoted_key: str) -> None:
        self.write(f"{', ' if self._keys else '{'}{quoted_key}: ")
        self._keys += 1

    def close_keys(self) -> None:
        self.write("}" if self._keys else "{}")
