import json
from dataclasses import dataclass, field
from typing import ClassVar

from tensorrt_llm._stand_in.text import split_at


@dataclass
class ToolCallItem:
    tool_index: int
    name: str | None = None
    parameters: str = ""


@dataclass
class StreamingParseResult:
    normal_text: str = ""
    calls: list = field(default_factory=list)


class _Qwen3ToolParser:
    """A parser that, like the real ones, yields a call's name and arguments separately."""

    def __init__(self):
        self._held = ""
        self._in_call = False
        self._arguments = None
        self._index = -1

    def parse_streaming_increment(self, new_text, tools):
        names = [tool.function.name for tool in tools]
        self._held += new_text
        if self._arguments is not None:
            item, self._arguments = ToolCallItem(self._index, parameters=self._arguments), None
            return StreamingParseResult(calls=[item])
        text = ""
        if not self._in_call:
            text, self._in_call, self._held = split_at(self._held, "<tool_call>")
        body, is_whole, rest = self._held.partition("</tool_call>")
        if not (self._in_call and is_whole):
            return StreamingParseResult(text)
        call, self._held, self._in_call = json.loads(body), rest, False
        if call["name"] not in names:
            return StreamingParseResult(text)
        self._index += 1
        self._arguments = json.dumps(call["arguments"])
        return StreamingParseResult(text, [ToolCallItem(self._index, call["name"])])

    def finish(self, tools):
        return StreamingParseResult("" if self._in_call else self._held)


class ToolParserFactory:
    parsers: ClassVar = {"qwen3": _Qwen3ToolParser}

    @staticmethod
    def create_tool_parser(tool_parser):
        if tool_parser not in ToolParserFactory.parsers:
            raise ValueError(f"no tool parser {tool_parser}")
        return ToolParserFactory.parsers[tool_parser]()
