from dataclasses import dataclass
from typing import ClassVar

from tensorrt_llm._stand_in.text import split_at


@dataclass
class ReasoningParserResult:
    content: str = ""
    reasoning_content: str = ""


class _ThinkParser:
    reasoning_start, reasoning_end = "<think>", "</think>"

    def __init__(self, in_reasoning):
        self.in_reasoning = in_reasoning
        self._buffer = ""

    def parse_delta(self, delta_text):
        parts, self._buffer, found = {False: "", True: ""}, self._buffer + delta_text, True
        while found:
            marker = self.reasoning_end if self.in_reasoning else self.reasoning_start
            before, found, self._buffer = split_at(self._buffer, marker)
            parts[self.in_reasoning] += before
            self.in_reasoning ^= found
        return ReasoningParserResult(parts[False], parts[True])

    def finish(self):
        held, self._buffer = self._buffer, ""
        return ReasoningParserResult(*(("", held) if self.in_reasoning else (held, "")))


class ReasoningParserFactory:
    _starts_in_reasoning: ClassVar = {"qwen3": False, "qwen3_5": True, "deepseek-r1": True}

    @classmethod
    def keys(cls):
        return cls._starts_in_reasoning.keys()

    @classmethod
    def create_reasoning_parser(cls, reasoning_parser, chat_template_kwargs=None):
        if reasoning_parser not in cls._starts_in_reasoning:
            raise ValueError(f"no reasoning parser {reasoning_parser}")
        return _ThinkParser(cls._starts_in_reasoning[reasoning_parser])
