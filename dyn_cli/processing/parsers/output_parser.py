"""Runs one sequence's text through a chain of stages: reasoning, stop strings and tool calls."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from dyn_cli.core.output_format import ContentMarkup
from dyn_cli.core.request import ChatContext, Decoding, Delta, FinishReason
from dyn_cli.processing.parsers.answer import scan_answer
from dyn_cli.processing.parsers.call_writer import index_tools
from dyn_cli.processing.parsers.deltas import DeltaBuilder
from dyn_cli.processing.parsers.formats import ToolFormat
from dyn_cli.processing.parsers.openers import list_openers
from dyn_cli.processing.parsers.reader import Scan, TextReader, TextSink
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.stop_strings import StopStringScanner


class TextStage(Protocol):
    """One stage of an `OutputParser`. It extracts what it recognizes, and passes on the rest."""

    def feed(self, text: str) -> None: ...

    def end(self, *, cut_off: bool) -> None:
        """Release any held text. `cut_off` says that a token limit ended the sequence."""


StageFactory = Callable[[DeltaBuilder, TextSink], TextStage]
"""Builds a stage, given the builder for what it recognizes and the sink for all other text."""


class OutputParser:
    """Turns one sequence's text into deltas. Text that passes every stage becomes content."""

    def __init__(
        self,
        decoding: Decoding,
        reasoning: StageFactory | None = None,
        calls: StageFactory | None = None,
    ) -> None:
        self.output = DeltaBuilder()
        """Collects what the stages find. A caller may add what it has parsed itself."""
        self._stops = StopStringScanner(
            decoding.stop, keep_match=decoding.include_stop_str_in_output
        )
        stops = partial(_StopStringStage, self._stops) if decoding.stop else None
        factories = (
            (stops, reasoning, calls) if decoding.stop_in_reasoning else (reasoning, stops, calls)
        )
        # Build the chain from its end, because each stage needs the next stage's `feed`.
        self._stages: list[TextStage] = []
        self._feed_chain: TextSink = self.output.add_content
        for build_stage in filter(None, reversed(factories)):
            self._stages.insert(0, build_stage(self.output, self._feed_chain))
            self._feed_chain = self._stages[0].feed

    @property
    def is_passthrough(self) -> bool:
        """Whether there are no stages, so that all text is content and none is held back."""
        return not self._stages

    @property
    def is_stopped(self) -> bool:
        """Whether a stop string has ended the sequence."""
        return self._stops.stopped is not None

    def feed(self, text: str, *, may_stop: bool = True) -> bool:
        """Parse more text, and return whether a stop string has ended the sequence."""
        self._stops.armed = may_stop
        self._feed_chain(text)
        return self.is_stopped

    def take(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        """End the engine step, and return its deltas in order. `finish` releases all held text."""
        if finish:
            for stage in self._stages:
                stage.end(cut_off=finish == "length" and not self._stops.stopped)
        return self.output.take_deltas(token_ids, finish, self._stops.stopped)


def build_output_parser(
    decoding: Decoding,
    chat: ChatContext,
    tool_format: ToolFormat | HarmonyFormat | None = None,
    reasoning_format: ThinkTagFormat | HarmonyFormat | None = None,
    content_markup: ContentMarkup | None = None,
) -> OutputParser:
    """Build a parser from dyn's own formats. Calls are parsed only if the chat offers tools."""
    tools = index_tools(chat.tools)
    if tools and isinstance(tool_format, HarmonyFormat):  # This one scan finds the reasoning too.
        return OutputParser(decoding, _make_scan_stage(tool_format.scan, tools=tools))
    variants = tool_format.variants if tools and tool_format else ()
    reasoning = answer = None
    if isinstance(reasoning_format, HarmonyFormat):
        reasoning = _make_scan_stage(reasoning_format.scan, tools={})
    elif reasoning_format:
        reasoning = _make_scan_stage(
            reasoning_format.scan,
            is_open=bool(chat.reasoning_open),
            openers=list_openers(variants),
            tools=tools,
            may_be_answer=lambda: chat.continues is None and not parser.is_stopped,
        )
    if variants or content_markup:
        content_markup = content_markup or ContentMarkup()
        answer = _make_scan_stage(
            scan_answer, variants=variants, content_markup=content_markup, tools=tools
        )
    parser: OutputParser = OutputParser(decoding, reasoning, answer)
    return parser


def _make_scan_stage(scan: Callable[..., Scan[None]], **options: object) -> StageFactory:
    return lambda output, sink: TextReader(lambda reader: scan(reader, output, sink, **options))


class _StopStringStage:
    """Passes text on until a stop string matches, and drops everything after it."""

    def __init__(self, scanner: StopStringScanner, _output: DeltaBuilder, sink: TextSink) -> None:
        self._scanner = scanner
        self._sink = sink

    def feed(self, text: str) -> None:
        if not self._scanner.stopped:
            self._sink(self._scanner.push(text))

    def end(self, *, cut_off: bool) -> None:
        self._sink(self._scanner.flush())
