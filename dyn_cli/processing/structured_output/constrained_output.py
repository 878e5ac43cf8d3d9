"""Parses a constrained output by the same `OutputLayout` that gave its grammar.

A format's ordinary parser has to guess, and can mistake a marker inside a JSON string for markup.
The grammar leaves nothing to guess, so this parser is exact, and treats any deviation as an error.
"""

import json
import re
from collections.abc import Mapping

from dyn_cli.core.errors import EngineError
from dyn_cli.core.grammar import ChoiceConstraint, JsonConstraint
from dyn_cli.core.processing import Answer
from dyn_cli.core.request import Delta, FinishReason
from dyn_cli.processing.parsers.deltas import DeltaBuilder, OutputStream
from dyn_cli.processing.parsers.json_calls import stream_value
from dyn_cli.processing.parsers.reader import MalformedOutput, Scan, TextReader, TrimmingSink
from dyn_cli.processing.parsers.tool_calls import ToolCallWriter
from dyn_cli.processing.parsers.values import dump_json
from dyn_cli.processing.structured_output.layout import OutputLayout, ToolCallLayout
from dyn_cli.processing.structured_output.markup import ArgumentTags
from dyn_cli.processing.structured_output.parameters import TaggedParameter

_KEY = re.compile(r"[^<>]*")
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
        reasoning, calls = self._layout.reasoning, self._layout.calls
        if reasoning and ((yield from reader.accept_exact(reasoning.open)) or reasoning.is_open):
            sink = TrimmingSink(self._output.add_reasoning, "\n")
            yield from reader.stream_until((reasoning.close,), sink)
            if reasoning.after_close:
                yield from reader.accept_exact(reasoning.after_close)
            else:
                yield from reader.read_whitespace()
        if calls and (yield from self._advance_to_calls(reader, calls)):
            yield from self._scan_calls(reader, calls)
        else:
            yield from self._scan_content(reader)

    def _advance_to_calls(self, reader: TextReader, calls: ToolCallLayout) -> Scan[bool]:
        """Emit any text before the calls, consume their marker, and return whether calls follow."""
        markup = calls.markup
        if (yield from reader.accept_exact(markup.marker)) or calls.constraint.required:
            return True
        if markup.is_marker_optional:
            return (yield from reader.is_next((markup.prefix or markup.before_name)[0]))
        if self._layout.content or not markup.may_follow_text:
            return False
        content = TrimmingSink(self._output.add_content, trim_start=False)
        if (yield from reader.stream_until((markup.marker,), content)):
            return True
        content.flush()
        return False

    def _scan_content(self, reader: TextReader) -> Scan[None]:
        yield from reader.accept_exact(self._layout.content_prefix)
        reader.start_recording()
        yield from reader.stream_until((), self._output.add_content)
        # Check that the content is complete: an engine may end it early, at a stop token that its
        # grammar did not know about.
        match self._layout.content, reader.stop_recording():
            case JsonConstraint(schema), text:
                _check_json(text, schema)
            case ChoiceConstraint(options), text if text not in options:
                raise MalformedOutput

    def _scan_calls(self, reader: TextReader, calls: ToolCallLayout) -> Scan[None]:
        markup, constraint = calls.markup, calls.constraint
        tools = [{"function": {"name": name}} for name in constraint.schemas]
        yield from reader.expect(*markup.prefix.split())
        while True:
            call = ToolCallWriter(self._output, tools, has_marker=False)
            yield from reader.expect(*markup.before_name.split())
            yield from call.read_name(reader)
            yield from reader.expect(*markup.after_name.split())
            schema = constraint.schemas[call.name]
            if markup.tags:
                parameters = calls.parameters[call.name]
                yield from _scan_tagged_arguments(reader, call, markup.tags, parameters, schema)
            else:
                yield from _scan_json(reader, call, "" if call.name in constraint.lax else schema)
            yield from reader.expect(*markup.after_arguments.split())
            yield from reader.read_whitespace()
            if not (yield from reader.peek()):
                return
            if markup.suffix and (yield from reader.accept_exact(markup.suffix)):
                return
            yield from reader.expect(*(markup.separator or "").split())


def _scan_tagged_arguments(
    reader: TextReader,
    call: ToolCallWriter,
    tags: ArgumentTags,
    parameters: Mapping[str, TaggedParameter],
    schema: str,
) -> Scan[None]:
    while (yield from reader.accept(tags.before_key.strip())):
        key = yield from reader.read_run(_KEY)
        yield from reader.expect(*tags.after_key.split())
        if key not in parameters:
            raise MalformedOutput
        call.write_key(key)
        form = parameters[key].form
        if form == "json":
            yield from _scan_json(reader, call, schema)
            yield from reader.expect(tags.after_value)
        else:
            yield from _scan_string(reader, call, tags, nullable=form == "text or null")
    if reader.cut_off:
        raise MalformedOutput
    call.close_object()


def _scan_string(
    reader: TextReader, call: ToolCallWriter, tags: ArgumentTags, *, nullable: bool
) -> Scan[None]:
    """Read an unquoted value and its closing tag, and write the value as a JSON string or null."""
    yield from reader.accept_exact(tags.string_padding)
    ends = (tags.string_padding + tags.after_value, tags.after_value)
    if nullable:
        # Jinja templates print null as `None`, and models learn that.
        for null in (word + end for word in ("null", "None") for end in ends):
            if (yield from reader.accept_exact(null)):
                call.write("null")
                return
    call.write('"')
    if not (yield from reader.stream_until(ends, call.write_escaped)):
        raise MalformedOutput
    call.write('"')


def _scan_json(reader: TextReader, call: ToolCallWriter, schema: str) -> Scan[None]:
    reader.start_recording()
    yield from stream_value(reader, call.write)
    _check_json(reader.stop_recording(), schema)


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
