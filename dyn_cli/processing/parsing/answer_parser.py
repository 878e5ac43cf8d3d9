"""One answer's text, through its stages: reasoning, stop strings, tool calls."""

from functools import partial

from dyn_cli.core.request import ChatContext, Decoding
from dyn_cli.processing.parsing.parts import Parts
from dyn_cli.processing.parsing.reader import Reader, Sink
from dyn_cli.processing.parsing.reasoning import Block, Channels
from dyn_cli.processing.parsing.tool_calls import ToolCallScanner, ToolFormat
from dyn_cli.processing.stops import StopScanner


class AnswerParser:
    def __init__(
        self,
        decoding: Decoding,
        chat: ChatContext,
        tool_format: ToolFormat | Channels | None = None,
        reasoning_format: Block | Channels | None = None,
    ) -> None:
        self.parts = parts = Parts()
        self.stops = StopScanner(decoding.stop, keep_match=decoding.include_stop_str_in_output)
        self.armed = True
        """Whether stop strings count yet."""
        self._stages: list[Reader | _Stops] = []  # last first
        self.feed: Sink = parts.content.append

        if isinstance(tool_format, ToolFormat) and chat.tools:
            self._prepend(Reader(ToolCallScanner(tool_format, chat.tools, parts).scan))
        if not decoding.stop_in_reasoning:
            self._prepend_stops(decoding)
        channels = tool_format if isinstance(tool_format, Channels) else reasoning_format
        if isinstance(channels, Channels):
            scan = partial(channels.scan, parts=parts, answer=self.feed, tools=chat.tools)
            self._prepend(Reader(scan))
        elif isinstance(reasoning_format, Block):
            is_open = bool(chat.reasoning_open)
            scan = partial(reasoning_format.scan, parts=parts, answer=self.feed, is_open=is_open)
            self._prepend(Reader(scan))
        if decoding.stop_in_reasoning:
            self._prepend_stops(decoding)

    def end(self, *, cut_off: bool) -> None:
        for stage in reversed(self._stages):
            stage.end(cut_off=cut_off and not self.stops.stopped)

    def _prepend(self, stage: "Reader | _Stops") -> None:
        self._stages.append(stage)
        self.feed = stage.feed

    def _prepend_stops(self, decoding: Decoding) -> None:
        if decoding.stop:
            self._prepend(_Stops(self, self.feed))


class _Stops:
    def __init__(self, owner: AnswerParser, sink: Sink) -> None:
        self._owner = owner
        self._sink = sink

    def feed(self, text: str) -> None:
        if not self._owner.stops.stopped:
            self._sink(self._owner.stops.push(text, armed=self._owner.armed))

    def end(self, *, cut_off: bool) -> None:
        self._sink(self._owner.stops.flush())
