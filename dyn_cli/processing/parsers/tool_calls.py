"""Reads a list of consecutive tool calls, from its opener to the end of its closing markup."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dyn_cli.core.output_format import CallMarkup
from dyn_cli.processing.parsers.call_writer import Schemas, ToolCallWriter
from dyn_cli.processing.parsers.deltas import DeltaBuilder
from dyn_cli.processing.parsers.json_calls import scan_call_object, stream_arguments
from dyn_cli.processing.parsers.markup import (
    accept_markup,
    compile_markup,
    fill_name,
    has_tag,
    is_tag,
    match_markup,
    skip_markup,
)
from dyn_cli.processing.parsers.openers import CallOpener, CallOpeners
from dyn_cli.processing.parsers.reader import MalformedOutput, Scan, TextReader
from dyn_cli.processing.parsers.tagged_calls import TaggedArgumentsParser


class CallStart(NamedTuple):
    """An opener that has been found in the output."""

    opener: CallOpener
    name: str
    """The function's name, or "" if it is still to come."""
    is_announced: bool
    """Whether the markup is so clear that even a function that was not offered makes a call."""
    mark: int
    """The reader's position before the opener."""


@dataclass(slots=True)
class CallList:
    """What `CallListParser` has found."""

    has_calls: bool = False
    has_closing_tag: bool = False
    is_closed: bool = False
    """Whether the last tag of the closing markup is there, or the output ends in its place."""
    malformed_text: str = ""
    """The raw text of a call that could not be read, which belongs to the content."""


@dataclass(frozen=True, slots=True)
class CallListParser:
    """Reads the calls of one sequence."""

    reader: TextReader
    openers: CallOpeners
    tools: Schemas

    def match_opener(
        self, openers: Sequence[CallOpener], *, is_in_marked_list: bool = False
    ) -> Scan[CallStart | None]:
        """Consume the first of `openers` that comes next, or consume nothing and return None."""
        start = self.reader.mark()
        for opener in openers:
            name = yield from match_markup(self.reader, opener.required)
            if name is None:
                continue
            is_announced = is_in_marked_list or (opener.is_marked and opener.is_complete)
            if is_announced or not name or name in self.tools:
                return CallStart(opener, name, is_announced, start)
            self.reader.rewind(start)
        return None

    def scan(self, first: CallStart, output: DeltaBuilder) -> Scan[CallList]:
        """Read the call that `first` has opened and those that follow it, into `output`."""
        reader, markup, result = self.reader, first.opener.markup, CallList()
        # The first call's tag vouches for later calls only if it opens a list that `end` closes.
        # Otherwise, text after a complete call is as likely to be prose as another call.
        is_marked_list = first.is_announced and bool(markup.end)
        start: CallStart | None = first
        while start:
            call = ToolCallWriter(output, self.tools, has_marker=start.is_announced)
            try:
                yield from self._scan_call(start, call)
            except MalformedOutput:
                # What was streamed of the call cannot be taken back, so it appears twice.
                if call.has_begun and reader.cut_off and (yield from reader.is_at_end()):
                    result.has_calls = True
                else:
                    result.malformed_text = reader.get_text_since(start.mark)
                return result
            result.has_calls = True
            closer_found = yield from skip_markup(reader, fill_name(start.opener.closer, call.name))
            result.has_closing_tag |= has_tag(closer_found)
            before_next = reader.mark()
            start = yield from self._match_next_call(markup, is_in_marked_list=is_marked_list)
            if start and has_tag(closer_found) and not (yield from self._is_set_apart(start)):
                reader.rewind(before_next)
                break
        end, before_separator = compile_markup(markup.end), reader.mark()
        yield from accept_markup(reader, compile_markup(markup.separator or ""))
        end_found = yield from skip_markup(reader, end)
        if not (end_found or (yield from reader.is_at_end())):
            reader.rewind(before_separator)
        result.has_closing_tag |= has_tag(end_found)
        tags = [*filter(is_tag, (*fill_name(first.opener.closer, call.name), *end))]
        has_last_tag = bool(tags) and tags[-1] in (*closer_found, *end_found)
        result.is_closed = has_last_tag or (yield from reader.is_at_end())
        return result

    def _is_set_apart(self, start: CallStart) -> Scan[bool]:
        """Return whether a call has an opening or a closing tag, which tells it from prose."""
        if _has_own_markup(start.opener):
            return True
        after_opener = self.reader.mark()
        call = ToolCallWriter(DeltaBuilder(), self.tools, has_marker=False)
        try:
            yield from self._scan_call(start, call)
            closer = fill_name(start.opener.closer, call.name)
            is_closed = has_tag((yield from skip_markup(self.reader, closer)))
        except MalformedOutput:
            is_closed = False
        self.reader.rewind(after_opener)
        return is_closed

    def _scan_call(self, start: CallStart, call: ToolCallWriter) -> Scan[None]:
        reader, opener = self.reader, start.opener
        if start.name:
            call.set_name(start.name)
        yield from skip_markup(reader, opener.optional)
        if opener.object_keys:
            yield from scan_call_object(reader, call, opener.object_keys)
        elif opener.markup.arguments is None:
            yield from stream_arguments(reader, call)
        else:
            parser = TaggedArgumentsParser(
                reader, call, opener.markup, lambda: self._is_at_next_call(opener.markup)
            )
            yield from parser.scan()

    def _match_next_call(
        self, markup: CallMarkup, *, is_in_marked_list: bool
    ) -> Scan[CallStart | None]:
        start = self.reader.mark()
        for separator in (markup.separator or "", ",", ";"):  # Models mix up the last two.
            if (yield from skip_markup(self.reader, compile_markup(separator))):
                break
        found = yield from self.match_opener(
            self.openers.after_call[markup], is_in_marked_list=is_in_marked_list
        )
        if found is None:
            self.reader.rewind(start)
            return None
        return found._replace(mark=start)

    def _is_at_next_call(self, markup: CallMarkup) -> Scan[bool]:
        start = self.reader.mark()
        found = yield from self._match_next_call(markup, is_in_marked_list=False)
        self.reader.rewind(start)
        return found is not None and _has_own_markup(found.opener)


def _has_own_markup(opener: CallOpener) -> bool:
    return opener.is_marked or opener.is_complete
