"""Splits a model's thinking from its answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dyn_cli.core.request import ChatContext
from dyn_cli.processing.parsers.json_calls import stream_arguments
from dyn_cli.processing.parsers.parts import Call, DeltaBuilder, Trimmed
from dyn_cli.processing.parsers.reader import MalformedOutput, Reader, Scan, TextSink

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkTagFormat:
    """Thinking between two markers, before the answer."""

    names: tuple[str, ...]
    open: str
    close: str
    implied: bool = False
    """The model thinks even if nothing opened the block."""

    def is_open_in(self, chat: ChatContext, prompt_end: Callable[[], str]) -> bool:
        """The prompt tells, whichever preprocessor made it and whatever its switches were."""
        if chat.reasoning_open is not None:
            return chat.reasoning_open
        if begun := chat.continues:
            return begun.lstrip().startswith(self.open) and self.close not in begun
        end = prompt_end().rstrip()
        return end.endswith(self.open) or (self.implied and not end.endswith(self.close))

    def scan(
        self,
        reader: Reader,
        parts: DeltaBuilder,
        answer: TextSink,
        *,
        is_open: bool,
        call_opens: tuple[str, ...],
    ) -> Scan[None]:
        space = yield from reader.space()
        if (yield from reader.take(self.open)):
            is_open, space = True, ""
        if is_open:
            reasoning = Trimmed(parts.reasoning.append, "\n")
            reasoning(space)
            marker = yield from reader.until((self.close, *call_opens), reasoning)
            if marker and marker != self.close:
                # Models both muse about calls and forget to close the block. The end tells which.
                held = [marker]
                closed = yield from reader.until((self.close,), held.append)
                (reasoning if closed or reader.cut_off else answer)("".join(held))
            yield from reader.word(_NEWLINES)
        else:
            answer(space)
        yield from reader.until((), answer)


@dataclass(frozen=True, slots=True, kw_only=True)
class HarmonyFormat:
    """gpt-oss: a series of messages, each with a header that names its channel or its tool."""

    names: tuple[str, ...]
    header_starts: tuple[str, ...] = ("<|start|>", "<|channel|>", " to=")
    header_end: str = "<|message|>"
    ends: tuple[str, ...] = ("<|end|>", "<|call|>", "<|return|>")
    thinking: str = "<|channel|>analysis"
    final: str = "<|channel|>final"
    next_message: str = "<|start|>assistant"
    recipient: str = r"to=functions\.([^\s<]+)"
    others: tuple[str, ...] = ("<|constrain|>",)
    example: str = (
        "<|channel|>commentary to=functions.get_weather <|constrain|>json"
        '<|message|>{"city": "Oslo", "days": 2}'
    )

    @property
    def open(self) -> str:
        return self.thinking + self.header_end

    @property
    def close(self) -> str:
        return self.ends[0]

    def scan(
        self,
        reader: Reader,
        parts: DeltaBuilder,
        answer: TextSink,
        *,
        tools: Sequence[Mapping[str, Any]],
    ) -> Scan[None]:
        spoken: set[bool] = set()
        while (yield from reader.peek()):
            header = yield from self._header(reader, answer)
            if tools and (recipient := re.search(self.recipient, header)):
                call = Call(parts, tools, marked=True)
                yield from self._call(reader, call, recipient[1], header, answer)
                continue
            thinks = self.thinking in header
            sink = parts.reasoning.append if thinks else answer
            if thinks in spoken and header:
                sink("\n")
            spoken.add(thinks)
            yield from reader.until(self.ends, sink)

    def _header(self, reader: Reader, answer: TextSink) -> Scan[str]:
        """Nothing, if the text goes on without one."""
        for start in self.header_starts:
            if (yield from reader.sees(start)):
                words: list[str] = []
                if (yield from reader.until((self.header_end,), words.append)):
                    return "".join(words) + self.header_end
                if not reader.cut_off:
                    answer("".join(words))
        return ""

    def _call(
        self, reader: Reader, call: Call, name: str, header: str, answer: TextSink
    ) -> Scan[None]:
        reader.start_recording()
        try:
            call.set_name(name)
            yield from stream_arguments(reader, call)
        except MalformedOutput:
            if not (call.begun and reader.cut_off and reader.exhausted):
                answer(header + reader.stop_recording())
        reader.stop_recording()
        rest = Trimmed(answer, left=False)
        yield from reader.until(self.ends, rest)
