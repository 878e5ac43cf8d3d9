"""Parses a constrained output by the same `OutputLayout` that gave its grammar.

A format's ordinary parser has to guess, and can mistake a marker inside a JSON string for markup.
The grammar leaves nothing to guess, so this parser is exact, and treats any deviation as an error.
"""

import json
import re
from collections.abc import Mapping

from dyn_cli.core.errors import EngineError
from dyn_cli.core.grammar import ChoiceConstraint, JsonConstraint
from dyn_cli.core.output_format import ArgumentMarkup
from dyn_cli.core.processing import Answer
from dyn_cli.core.request import Delta, FinishReason
from dyn_cli.processing.parsers.answer import accept_content_end, skip_content_start
from dyn_cli.processing.parsers.call_writer import ToolCallWriter
from dyn_cli.processing.parsers.deltas import DeltaBuilder, OutputStream
from dyn_cli.processing.parsers.json_calls import stream_value
from dyn_cli.processing.parsers.markup import (
    accept_markup,
    compile_markup,
    find_marker,
    get_leading_space,
    get_trailing_space,
    match_markup,
    skip_markup,
)
from dyn_cli.processing.parsers.reader import MalformedOutput, Scan, TextReader, TrimmingSink
from dyn_cli.processing.parsers.values import dump_json
from dyn_cli.processing.structured_output.layout import (
    OutputLayout,
    ReasoningLayout,
    ToolCallLayout,
)
from dyn_cli.processing.structured_output.parameters import (
    TaggedParameter,
    ValueForm,
    list_value_forms,
)

_STRING_AND_COLON = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?')


class ConstrainedOutputStream(OutputStream):
    """Turns one constrained sequence's tokens into deltas."""

    def __init__(self, layout: OutputLayout, detokenizer: Answer) -> None:
        """`detokenizer` must return every token's text as content, including special tokens."""
        self._layout = layout
        self._detokenizer = detokenizer
        self._output = DeltaBuilder()
        self._reader = TextReader(self._scan)

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        text = self._detokenizer.push(token_ids, finish)
        try:
            self._reader.feed(text.content)
            if text.finish:
                self._reader.end(cut_off=text.finish == "length")
        except MalformedOutput:
            if not self._reader.cut_off:
                raise EngineError(
                    "The engine's output does not match the requested schema or grammar."
                ) from None
        return self._output.take_deltas(text.token_ids, text.finish)

    def _scan(self, reader: TextReader) -> Scan[None]:
        layout = self._layout
        if layout.reasoning:
            yield from self._scan_reasoning(reader, layout.reasoning)
        name = yield from self._match_first_call(reader)
        if not name:
            if layout.calls and layout.calls.constraint.required:
                raise MalformedOutput
            yield from reader.accept_exact(layout.content_prefix)
            yield from skip_content_start(reader, layout.content_markup)
            if layout.content:
                yield from self._scan_constrained_content(reader)
                return
            name = yield from self._scan_free_content(reader)
        if name:
            assert layout.calls
            yield from self._scan_calls(reader, layout.calls, name)

    def _scan_reasoning(self, reader: TextReader, reasoning: ReasoningLayout) -> Scan[None]:
        start = reader.mark()
        if not (yield from reader.accept(reasoning.open)):
            reader.rewind(start)
            if not reasoning.is_open:
                return
        sink = TrimmingSink(self._output.add_reasoning, "\n")
        yield from reader.stream_until((reasoning.close,), sink)
        if reasoning.after_close:
            yield from reader.accept_exact(reasoning.after_close)
        else:
            yield from reader.read_whitespace()

    def _match_first_call(self, reader: TextReader) -> Scan[str | None]:
        """If calls begin here, consume the markup before the arguments, and return the name."""
        calls = self._layout.calls
        if calls is None:
            return None
        after_opener = "".join(calls.markup.before_arguments.partition("$name")[1:])
        for opener in calls.openers:
            start = reader.mark()
            name = yield from match_markup(reader, compile_markup(opener.text + after_opener))
            if name in calls.constraint.schemas:
                return name
            reader.rewind(start)
        return None

    def _scan_free_content(self, reader: TextReader) -> Scan[str | None]:
        """Read content up to the end or to a call. Return the name of that call's function."""
        calls, markup = self._layout.calls, self._layout.content_markup
        call_markers = [opener.marker for opener in calls.openers if opener.marker] if calls else []
        markers = (*call_markers, *filter(None, [markup.end and find_marker(markup.end)]))
        content = TrimmingSink(self._output.add_content, trim_start=False)
        while marker := (yield from reader.stream_up_to(markers, content)):
            name = yield from self._match_first_call(reader)
            if name or (yield from accept_content_end(reader, markup)):
                return name
            if marker in call_markers:
                raise MalformedOutput
            yield from reader.accept_exact(marker)
            content(marker)
        content.flush()
        return None

    def _scan_constrained_content(self, reader: TextReader) -> Scan[None]:
        markup, pieces = self._layout.content_markup, []

        def add_content(text: str) -> None:
            pieces.append(text)
            self._output.add_content(text)

        markers = (find_marker(markup.end),) if markup.end else ()
        while marker := (yield from reader.stream_up_to(markers, add_content)):
            if not (yield from accept_content_end(reader, markup)):
                yield from reader.accept_exact(marker)
                add_content(marker)
        # Check that the content is complete: an engine may end it early, at a stop token that its
        # grammar did not know about.
        match self._layout.content, "".join(pieces):
            case JsonConstraint(schema), text:
                _check_json(text, schema)
            case ChoiceConstraint(options), text if text not in options:
                raise MalformedOutput

    def _scan_calls(
        self, reader: TextReader, calls: ToolCallLayout, name: str | None
    ) -> Scan[None]:
        """Read the calls, the first of which has been read up to its arguments."""
        markup, constraint = calls.markup, calls.constraint
        next_call = compile_markup((markup.separator or "") + markup.before_arguments)
        while name:
            if name not in constraint.schemas:
                raise MalformedOutput
            call = ToolCallWriter(self._output, {name: {}}, has_marker=False)
            call.set_name(name)
            schema = constraint.schemas[name]
            if markup.arguments and name in calls.parameters:
                parameters = calls.parameters[name]
                yield from _scan_arguments(reader, call, markup.arguments, parameters, schema)
            else:
                yield from _scan_json(reader, call, "" if name in constraint.lax else schema)
            yield from _expect_markup(reader, markup.after_arguments)
            name = yield from match_markup(reader, next_call)
        yield from skip_markup(reader, compile_markup(markup.end))
        if not (yield from reader.is_at_end()):
            raise MalformedOutput


def _expect_markup(reader: TextReader, markup: str) -> Scan[None]:
    if not (yield from accept_markup(reader, compile_markup(markup))):
        raise MalformedOutput


def _scan_arguments(
    reader: TextReader,
    call: ToolCallWriter,
    markup: ArgumentMarkup,
    parameters: Mapping[str, TaggedParameter],
    schema: str,
) -> Scan[None]:
    """Read arguments that are written one by one."""
    lead = markup.start
    while found := (yield from _match_argument(reader, markup, lead, parameters)):
        key, value = found
        call.write_key(key)
        if value.form in ("json", "null"):
            yield from _scan_json(reader, call, schema)
            yield from reader.expect(value.closer)
        else:
            yield from _scan_text(reader, call, value)
        lead = markup.separator
    if reader.cut_off:
        raise MalformedOutput
    yield from _expect_markup(reader, markup.end if call.keys else markup.empty)
    call.close_object()


def _match_argument(
    reader: TextReader, markup: ArgumentMarkup, lead: str, parameters: Mapping[str, TaggedParameter]
) -> Scan[tuple[str, ValueForm] | None]:
    """Consume `lead` and an argument up to its value, and return its key and its value's form."""
    before_key = compile_markup(lead + markup.before_key)
    for key in sorted(parameters, key=len, reverse=True):
        for value in list_value_forms(markup, key, parameters[key]):
            atoms = (*before_key, key, *compile_markup(value.markup.before))
            if (yield from accept_markup(reader, atoms)):
                return key, value
    return None


def _scan_text(reader: TextReader, call: ToolCallWriter, value: ValueForm) -> Scan[None]:
    """Read an unquoted value and its closer, and write the value as a JSON string or null."""
    yield from reader.accept_exact(get_trailing_space(value.markup.before))
    ends = (get_leading_space(value.markup.after) + value.closer, value.closer)
    # Jinja templates print null as `None`, and models learn that.
    for null in (word + end for word in ("null", "None") for end in ends):
        start = reader.mark()
        if value.form == "text or null" and (yield from reader.accept_exact(null)):
            if not (yield from _is_continued(reader, value)):
                call.write("null")
                return
            reader.rewind(start)
    call.write('"')
    while end := (yield from reader.stream_until(ends, call.write_escaped)):
        if not (yield from _is_continued(reader, value)):
            call.write('"')
            return
        call.write_escaped(end)
    raise MalformedOutput


def _is_continued(reader: TextReader, value: ValueForm) -> Scan[bool]:
    """Return whether the closer that was just read is part of the text."""
    if not value.continuation:
        return False
    start = reader.mark()
    ahead = (yield from reader.read_character()) + (yield from reader.read_character())
    reader.rewind(start)
    return bool(re.match(value.continuation, ahead))


def _scan_json(reader: TextReader, call: ToolCallWriter, schema: str) -> Scan[None]:
    start = reader.mark()
    yield from stream_value(reader, call.write)
    _check_json(reader.get_text_since(start), schema)


def _check_json(text: str, schema: str) -> None:
    """Raise `MalformedOutput` if `text` is incomplete JSON, or has a key that evaded the schema."""
    try:
        json.loads(text, parse_int=str)  # `int` would reject a number with thousands of digits.
    except (ValueError, RecursionError) as error:
        raise MalformedOutput from error
    if "\\u" not in text:
        return
    # If a declared key is spelled with a \u escape, llguidance treats it as an additional property
    # and allows any value for it.
    for string, colon in _STRING_AND_COLON.findall(text):
        if colon:
            key = dump_json(json.loads(string))
            if key != string and f"{key}:" in schema:
                raise MalformedOutput
