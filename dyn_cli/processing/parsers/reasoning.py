"""Separates a model's reasoning from the rest of its output."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from dyn_cli.core.output_format import DERIVED_PARSER, CallMarkup, ReasoningMarkup
from dyn_cli.core.request import ChatContext
from dyn_cli.processing.parsers.call_writer import Schemas, ToolCallWriter
from dyn_cli.processing.parsers.deltas import DeltaBuilder
from dyn_cli.processing.parsers.json_calls import stream_arguments
from dyn_cli.processing.parsers.openers import CallOpeners
from dyn_cli.processing.parsers.reader import (
    MalformedOutput,
    Scan,
    TextReader,
    TextSink,
    TrimmingSink,
)
from dyn_cli.processing.parsers.tool_calls import CallListParser


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkTagFormat:
    """Reasoning in one block at the start of the output, such as `<think>...</think>`."""

    names: tuple[str, ...]
    """The format's names for `--reasoning-parser`: vLLM's first, then other engines'."""
    open: str
    close: str
    padding: str = "\n"
    """The whitespace characters next to the markers that are not part of the text."""
    starts_open: bool = False
    """Whether the model reasons even if neither it nor the prompt wrote the opening tag."""

    @classmethod
    def from_markup(cls, markup: ReasoningMarkup) -> "ThinkTagFormat":
        names = (DERIVED_PARSER,)
        return cls(names=names, open=markup.open, close=markup.close, padding=markup.padding)

    def is_open_after_prompt(self, chat: ChatContext, decode_prompt_end: Callable[[], str]) -> bool:
        """Return whether the output begins inside the reasoning block.

        This looks at the prompt's last tokens, so it holds for any preprocessor and any template
        arguments.
        """
        if chat.reasoning_open is not None:
            return chat.reasoning_open
        if chat.continues:
            return (
                chat.continues.lstrip().startswith(self.open) and self.close not in chat.continues
            )
        end = decode_prompt_end().rstrip()
        return end.endswith(self.open) or (self.starts_open and not end.endswith(self.close))

    def scan(
        self,
        reader: TextReader,
        output: DeltaBuilder,
        content: TextSink,
        *,
        is_open: bool,
        openers: CallOpeners,
        tools: Schemas,
        may_be_answer: Callable[[], bool],
    ) -> Scan[None]:
        """Write the reasoning to `output`, and pass all other text to `content`.

        If the prompt opened the block and the model stops without closing it, the model has
        answered at once. If `may_be_answer` agrees, that text is then repeated as content.
        """
        padding = re.compile(f"[{self.padding}]*")
        whitespace = yield from reader.read_whitespace()
        is_opened_by_model = yield from reader.accept_exact(self.open)
        if is_open or is_opened_by_model:
            reasoning, start = TrimmingSink(output.add_reasoning, self.padding), reader.mark()
            reasoning("" if is_opened_by_model else whitespace)
            marker = yield from self._stream_thought(
                CallListParser(reader, openers, tools), reasoning
            )
            if not (marker or reader.cut_off or is_opened_by_model) and may_be_answer():
                content(reader.get_text_since(start))
            elif marker and marker != self.close:
                # The model may be thinking about a call, or may be making one without having
                # closed the block. Hold the text: it is a real call only if no closing tag follows.
                held = [marker]
                closed = yield from reader.stream_until((self.close,), held.append)
                sink = reasoning if closed or reader.cut_off else content
                sink("".join(held))
            yield from reader.read_run(padding)
        elif (yield from reader.accept_exact(self.close)):  # An empty block may lack its opener.
            yield from reader.read_run(padding)
        else:
            content(whitespace)
        yield from reader.stream_until((), content)

    def _stream_thought(self, calls: CallListParser, sink: TextSink) -> Scan[str | None]:
        """Stream reasoning to `sink`. Consume and return the closing tag or a call's opener."""
        reader, openers = calls.reader, calls.openers
        while marker := (yield from reader.stream_up_to((self.close, *openers.tag_markers), sink)):
            start = reader.mark()
            if marker != self.close and (yield from calls.match_opener(openers.by_marker[marker])):
                return reader.get_text_since(start)
            yield from reader.accept_exact(marker)
            if marker == self.close:
                break
            sink(marker)
        return marker


@dataclass(frozen=True, slots=True, kw_only=True)
class HarmonyFormat:
    """gpt-oss's format: a series of messages, each with a header that names its channel or tool.

    The one format covers both reasoning and tool calls.
    """

    names: tuple[str, ...]
    header_starts: tuple[str, ...] = ("<|start|>", "<|channel|>", " to=")
    header_end: str = "<|message|>"
    message_ends: tuple[str, ...] = ("<|end|>", "<|call|>", "<|return|>")
    reasoning_channel: str = "<|channel|>analysis"
    final_channel: str = "<|channel|>final"
    next_message: str = "<|start|>assistant"
    recipient_pattern: str = r"to=functions\.([^\s<]+)"
    other_markers: tuple[str, ...] = ("<|constrain|>",)
    """Special tokens that the parser ignores, but that must be kept in a header's text."""
    variants: tuple[CallMarkup, ...] = (
        CallMarkup(
            start="<|channel|>commentary ",
            before_arguments="to=functions.$name <|constrain|>json<|message|>",
            separator=None,
        ),
    )
    """The usual way to write a call, for grammars and examples. `scan` reads the others too."""

    @property
    def open(self) -> str:
        """The text that begins the reasoning."""
        return self.reasoning_channel + self.header_end

    @property
    def close(self) -> str:
        """The text that ends the reasoning."""
        return self.message_ends[0]

    def scan(
        self,
        reader: TextReader,
        output: DeltaBuilder,
        content: TextSink,
        *,
        tools: Schemas,
    ) -> Scan[None]:
        """Write the reasoning and calls to `output`, and pass all other text to `content`."""
        used_channels: set[str] = set()
        while (yield from reader.peek()):
            header = yield from self._read_header(reader, content)
            recipient = re.search(self.recipient_pattern, header) if tools else None
            if recipient:
                call = ToolCallWriter(output, tools, has_marker=True)
                yield from self._scan_call(reader, call, recipient[1], header, content)
                continue
            channel = "reasoning" if self.reasoning_channel in header else "content"
            sink = output.add_reasoning if channel == "reasoning" else content
            if header and channel in used_channels:
                sink("\n")  # Keep two messages of one channel apart.
            used_channels.add(channel)
            yield from reader.stream_until(self.message_ends, sink)

    def _read_header(self, reader: TextReader, content: TextSink) -> Scan[str]:
        """Consume and return a message's header, or return "" if no header comes next."""
        for start in self.header_starts:
            if (yield from reader.is_next(start)):
                pieces: list[str] = []
                if (yield from reader.stream_until((self.header_end,), pieces.append)):
                    return "".join(pieces) + self.header_end
                if not reader.cut_off:
                    content("".join(pieces))
        return ""

    def _scan_call(
        self, reader: TextReader, call: ToolCallWriter, name: str, header: str, content: TextSink
    ) -> Scan[None]:
        """Read the body of a message to a tool. A malformed call's raw text becomes content."""
        start = reader.mark()
        try:
            call.set_name(name)
            yield from stream_arguments(reader, call)
        except MalformedOutput:
            if not (call.has_begun and reader.cut_off and reader.is_exhausted):
                content(header + reader.get_text_since(start))
        yield from reader.stream_until(self.message_ends, TrimmingSink(content, trim_start=False))
