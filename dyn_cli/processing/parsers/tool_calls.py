"""Finds the tool calls in an answer's text. What is not a call stays content."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dyn_cli.processing.parsers.parts import Call, DeltaBuilder, Trimmed
from dyn_cli.processing.parsers.reader import MalformedOutput, Reader, Scan, TextSink


class CallSyntax(Protocol):
    @property
    def start(self) -> str:
        """What every call begins with, if anything."""

    def scan(self, reader: Reader, call: Call) -> Scan[None]: ...


@dataclass(frozen=True, slots=True)
class Layout:
    """A run of calls: `lead (call after_call separator)+ close`. All but `lead` may be missing."""

    call: CallSyntax
    lead: str = ""
    after_call: tuple[str, ...] = ()
    separator: str = ""
    close: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    names: tuple[str, ...]
    """vLLM's name first, then the others that engines have for it."""
    opens: tuple[str, ...]
    layouts: tuple[Layout, ...]
    """The first whose `lead` is there applies."""
    bare: str = ""
    """An answer that begins with this may be calls, with no opening marker."""
    example: str
    """A call of `get_weather(city="Oslo", days=2)`."""

    def scan(
        self,
        reader: Reader,
        parts: DeltaBuilder,
        content: TextSink,
        *,
        tools: Sequence[Mapping[str, Any]],
    ) -> Scan[None]:
        return _Scanner(self, tools, parts, content).scan(reader)


class _Scanner:
    def __init__(
        self,
        fmt: ToolFormat,
        tools: Sequence[Mapping[str, Any]],
        parts: DeltaBuilder,
        content: TextSink,
    ) -> None:
        self._format = fmt
        self._tools = tools
        self._parts = parts
        self._content = Trimmed(content, left=False)  # space around calls is markup
        self._ends_with_call = False

    def scan(self, reader: Reader) -> Scan[None]:
        self._text((yield from reader.space()))
        if self._format.bare and (yield from reader.sees(self._format.bare)):
            yield from self._run(reader, marker="")
        while marker := (yield from reader.until(self._format.opens, self._text)):
            yield from self._run(reader, marker)
        if not self._ends_with_call:
            self._content.flush()

    def _text(self, text: str) -> None:
        self._ends_with_call &= not text.strip()
        self._content(text)

    def _run(self, reader: Reader, marker: str) -> Scan[None]:
        reader.start_recording()
        for layout in self._format.layouts:
            if (yield from reader.accept(layout.lead)):
                break
        else:
            self._text(marker + reader.stop_recording())
            return
        # What follows a closed call is as likely to be prose as another call.
        marked_later = bool(marker) and bool(layout.close)
        more = yield from self._call(reader, layout, marker, marked=bool(marker))
        while more:
            more = yield from self._call(reader, layout, "", marked=marked_later)
        self._text(reader.stop_recording())

    def _call(self, reader: Reader, layout: Layout, marker: str, *, marked: bool) -> Scan[bool]:
        """Reads one call and the markup after it. True if another follows."""
        call = Call(self._parts, self._tools, marked=marked)
        try:
            yield from layout.call.scan(reader, call)
        except MalformedOutput:
            self._give_up(reader, call, marker)
            return False
        self._content.drop_held()
        self._ends_with_call = True
        if call.leftover:
            self._text(call.leftover)
            return False
        yield from _skip(reader, layout.after_call)
        separated = bool(layout.separator) and (yield from reader.accept(layout.separator))
        if separated and not (layout.close and (yield from reader.accept(layout.close[0]))):
            return True
        yield from reader.space()
        if layout.call.start and (yield from reader.sees(layout.call.start)):
            return True
        spare = reader.stop_recording()
        reader.start_recording()
        if not (yield from _skip(reader, layout.close)) and not spare.strip():
            self._text(spare)
        return False

    def _give_up(self, reader: Reader, call: Call, marker: str) -> None:
        """What was sent of a call cannot be taken back, so its markup comes as content too."""
        markup = marker + reader.stop_recording()
        if call.begun and reader.cut_off and reader.exhausted:
            self._ends_with_call = True
        else:
            self._text(markup)


def _skip(reader: Reader, literals: Sequence[str]) -> Scan[bool]:
    """Reads past those that are there. The recording restarts after the last of them."""
    found = False
    reader.start_recording()
    for literal in literals:
        if (yield from reader.accept(literal)):
            found = True
            reader.start_recording()
    return found
