"""One answer's text, through its stages: reasoning, stop strings, tool calls."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from dyn_cli.core.request import ChatContext, Decoding, Delta, FinishReason
from dyn_cli.processing.parsers.parts import DeltaBuilder
from dyn_cli.processing.parsers.reader import Reader, Scan, TextSink
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.stop_strings import StopStringScanner
from dyn_cli.processing.parsers.tool_calls import ToolFormat


class TextStage(Protocol):
    def feed(self, text: str) -> None: ...

    def end(self, *, cut_off: bool) -> None: ...


MakeStage = Callable[[DeltaBuilder, TextSink], TextStage]
"""The stage puts what it recognises into the parts, and passes the other text on."""


class OutputParser:
    def __init__(
        self, decoding: Decoding, reasoning: MakeStage | None = None, calls: MakeStage | None = None
    ) -> None:
        self._parts = DeltaBuilder()
        self._stops = StopStringScanner(
            decoding.stop, keep_match=decoding.include_stop_str_in_output
        )
        stops = partial(_Stops, self._stops) if decoding.stop else None
        order = (
            (stops, reasoning, calls) if decoding.stop_in_reasoning else (reasoning, stops, calls)
        )
        self._stages: list[TextStage] = []
        self._feed: TextSink = self._parts.content.append
        for make in filter(None, reversed(order)):
            self._stages.insert(0, make(self._parts, self._feed))
            self._feed = self._stages[0].feed

    @property
    def is_plain(self) -> bool:
        """All text is content, and none is held back."""
        return not self._stages

    def feed(self, text: str, *, may_stop: bool = True) -> bool:
        """True if a stop string has ended the answer."""
        self._stops.armed = may_stop
        self._feed(text)
        return self._stops.stopped is not None

    def take(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        """What was found since the last delta. With `finish`, nothing is held back."""
        for stage in self._stages if finish else ():
            stage.end(cut_off=finish == "length" and not self._stops.stopped)
        return self._parts.take(token_ids, finish, self._stops.stopped)


def build_output_parser(
    decoding: Decoding,
    chat: ChatContext,
    tool_format: ToolFormat | HarmonyFormat | None = None,
    reasoning_format: ThinkTagFormat | HarmonyFormat | None = None,
) -> OutputParser:
    tools = tool_format if chat.tools else None
    if isinstance(tools, HarmonyFormat):  # they hold the reasoning too
        return OutputParser(decoding, _scanning(tools.scan, tools=chat.tools))
    reasoning = None
    if isinstance(reasoning_format, HarmonyFormat):
        reasoning = _scanning(reasoning_format.scan, tools=())
    elif reasoning_format:
        opens = tools.opens if tools else ()
        reasoning = _scanning(
            reasoning_format.scan, is_open=bool(chat.reasoning_open), call_opens=opens
        )
    calls = _scanning(tools.scan, tools=chat.tools) if tools else None
    return OutputParser(decoding, reasoning, calls)


def _scanning(scan: Callable[..., Scan[None]], **options: object) -> MakeStage:
    return lambda parts, sink: Reader(lambda reader: scan(reader, parts, sink, **options))


class _Stops:
    def __init__(self, scanner: StopStringScanner, parts: DeltaBuilder, sink: TextSink) -> None:
        self._scanner = scanner
        self._sink = sink

    def feed(self, text: str) -> None:
        if not self._scanner.stopped:
            self._sink(self._scanner.push(text))

    def end(self, *, cut_off: bool) -> None:
        self._sink(self._scanner.flush())
