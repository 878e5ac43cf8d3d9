"""Finds tool calls in streamed text. Whatever is not a valid call remains content.

A `ToolFormat` describes the markup around calls. The syntax of a single call is a `CallSyntax`,
implemented in `json_calls`, `python_calls` and `tagged_calls`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dyn_cli.processing.parsers.deltas import DeltaBuilder
from dyn_cli.processing.parsers.reader import (
    MalformedOutput,
    Scan,
    TextReader,
    TextSink,
    TrimmingSink,
)
from dyn_cli.processing.parsers.values import dump_json, escape_json_string

_FUNCTION_NAME = re.compile(r"[\w.:/-]*")


class ToolCallWriter:
    """Writes one tool call to a `DeltaBuilder`, with its arguments as JSON.

    Nothing is emitted before the first `write`, so until then the call can still become content.
    """

    def __init__(
        self, output: DeltaBuilder, tools: Sequence[Mapping[str, Any]], *, has_marker: bool
    ) -> None:
        """`has_marker` says that a marker such as `<tool_call>` announced this call."""
        self._output = output
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._has_marker = has_marker
        self._has_keys = False
        self.name = ""
        self.has_begun = False
        """Whether part of the call has been emitted, which cannot be undone."""
        self.trailing_text = ""
        """Text after the complete call that was consumed as markup, but is really content."""

    @property
    def schema(self) -> Mapping[str, Any]:
        """The JSON schema of the function's parameters, or {} for an unknown function."""
        return self._functions.get(self.name, {}).get("parameters") or {}

    def read_name(self, reader: TextReader) -> Scan[None]:
        yield from reader.read_whitespace()
        self.set_name((yield from reader.read_run(_FUNCTION_NAME)))

    def set_name(self, name: object) -> None:
        """Set the function's name, or raise `MalformedOutput` if it cannot be one.

        Without a marker, only the name of an offered tool distinguishes a call from ordinary text.
        """
        if not isinstance(name, str):
            raise MalformedOutput
        is_plausible = self._has_marker and name and _FUNCTION_NAME.fullmatch(name)
        if not (name in self._functions or is_plausible):
            raise MalformedOutput
        self.name = name

    def write(self, text: str) -> None:
        """Append raw JSON text to the arguments."""
        if not self.has_begun:
            self.has_begun = True
            self._output.begin_call(self.name)
        self._output.add_arguments(text)

    def write_escaped(self, text: str) -> None:
        """Append text to a JSON string whose opening quote has been written."""
        self.write(escape_json_string(text))

    def write_key(self, key: str) -> None:
        """Begin the next argument, for formats that write arguments one by one."""
        self.write(f"{', ' if self._has_keys else '{'}{dump_json(key)}: ")
        self._has_keys = True

    def close_object(self) -> None:
        """End the arguments that `write_key` began."""
        self.write("}" if self._has_keys else "{}")


class CallSyntax(Protocol):
    """The way a format writes one call's name and arguments."""

    @property
    def start(self) -> str:
        """The text with which every call begins, or "" if there is none."""

    def scan(self, reader: TextReader, call: ToolCallWriter) -> Scan[None]:
        """Read one call into `call`, or raise `MalformedOutput`."""


@dataclass(frozen=True, slots=True)
class CallListSyntax:
    """The markup of consecutive calls: `prefix (call after_call separator)+ suffix`.

    The parser requires `prefix`, and tolerates a model that omits any of the other markup.
    """

    call: CallSyntax
    prefix: str = ""
    after_call: tuple[str, ...] = ()
    separator: str = ""
    suffix: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """One model family's way of writing tool calls."""

    names: tuple[str, ...]
    """The format's names for `--tool-call-parser`: vLLM's first, then other engines'."""
    markers: tuple[str, ...]
    """The strings that announce calls, such as `<tool_call>`."""
    syntaxes: tuple[CallListSyntax, ...]
    """What may follow a marker. The first syntax whose `prefix` matches is used."""
    unmarked_start: str = ""
    """If the output begins with this text, it may be calls even though no marker precedes them."""
    example: str
    """The call `get_weather(city="Oslo", days=2)` in this format."""

    def scan(
        self,
        reader: TextReader,
        output: DeltaBuilder,
        content: TextSink,
        *,
        tools: Sequence[Mapping[str, Any]],
    ) -> Scan[None]:
        """Write the text's calls to `output`, and pass all other text to `content`."""
        return _ToolCallScanner(self, tools, output, content).scan(reader)


class _ToolCallScanner:
    """The state of `ToolFormat.scan` for one sequence."""

    def __init__(
        self,
        tool_format: ToolFormat,
        tools: Sequence[Mapping[str, Any]],
        output: DeltaBuilder,
        content: TextSink,
    ) -> None:
        self._format = tool_format
        self._tools = tools
        self._output = output
        # Whitespace next to a call is markup, so it is held until it is known to be content.
        self._content = TrimmingSink(content, trim_start=False)
        self._ends_with_call = False

    def scan(self, reader: TextReader) -> Scan[None]:
        self._add_content((yield from reader.read_whitespace()))
        unmarked_start = self._format.unmarked_start
        if unmarked_start and (yield from reader.is_next(unmarked_start)):
            yield from self._scan_calls(reader, marker="")
        while marker := (yield from reader.stream_until(self._format.markers, self._add_content)):
            yield from self._scan_calls(reader, marker)
        if not self._ends_with_call:
            self._content.flush()

    def _add_content(self, text: str) -> None:
        if self._ends_with_call and text.strip():
            self._ends_with_call = False
        self._content(text)

    def _scan_calls(self, reader: TextReader, marker: str) -> Scan[None]:
        """Read the calls that follow `marker`. Text that is not a call is restored as content."""
        reader.start_recording()
        for syntax in self._format.syntaxes:
            if (yield from reader.accept(syntax.prefix)):
                break
        else:
            self._add_content(marker + reader.stop_recording())
            return
        # The marker vouches for later calls only if it opens a list that a suffix closes.
        # Otherwise, text after a complete call is as likely to be prose as another call.
        marks_later_calls = bool(marker and syntax.suffix)
        has_more = yield from self._scan_call(reader, syntax, marker, has_marker=bool(marker))
        while has_more:
            has_more = yield from self._scan_call(reader, syntax, "", has_marker=marks_later_calls)
        self._add_content(reader.stop_recording())

    def _scan_call(
        self, reader: TextReader, syntax: CallListSyntax, marker: str, *, has_marker: bool
    ) -> Scan[bool]:
        """Read one call and the markup after it, and return whether another call follows."""
        call = ToolCallWriter(self._output, self._tools, has_marker=has_marker)
        try:
            yield from syntax.call.scan(reader, call)
        except MalformedOutput:
            self._abandon_call(reader, call, marker)
            return False
        self._content.drop_held()
        self._ends_with_call = True
        if call.trailing_text:
            self._add_content(call.trailing_text)
            return False
        yield from _skip_markup(reader, syntax.after_call)
        if syntax.separator and (yield from reader.accept(syntax.separator)):
            is_list_closed = syntax.suffix and (yield from reader.accept(syntax.suffix[0]))
            if not is_list_closed:
                return True
        yield from reader.read_whitespace()
        if syntax.call.start and (yield from reader.is_next(syntax.call.start)):
            return True
        gap = reader.stop_recording()
        has_suffix = yield from _skip_markup(reader, syntax.suffix)
        if not has_suffix and not gap.strip():
            self._add_content(gap)
        return False

    def _abandon_call(self, reader: TextReader, call: ToolCallWriter, marker: str) -> None:
        """Emit a malformed call's raw text as content, unless the token limit cut the call short.

        Any part of the call that was already streamed cannot be taken back, so it appears twice.
        """
        raw_text = marker + reader.stop_recording()
        if call.has_begun and reader.cut_off and reader.is_exhausted:
            self._ends_with_call = True
        else:
            self._add_content(raw_text)


def _skip_markup(reader: TextReader, literals: Sequence[str]) -> Scan[bool]:
    """Consume whichever of the literals are present, and return whether any was.

    The reader's recording restarts after the last literal found.
    """
    found = False
    reader.start_recording()
    for literal in literals:
        if (yield from reader.accept(literal)):
            found = True
            reader.start_recording()
    return found
