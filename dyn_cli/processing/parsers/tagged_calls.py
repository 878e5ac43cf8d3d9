"""Parses arguments that a model writes one by one, between tags or as in a Python call.

Strings are not escaped in most such formats, so a value may contain any of the format's markup. A
value ends at the first of these:

1. Its closing markup, if the next argument or the end of the call follows that.
2. The end of the call, or an argument that is still missing and is laid out exactly as in the
   format. The model has then forgotten the closing markup.
"""

import re
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

from dyn_cli.core.output_format import ArgumentMarkup, CallMarkup, ValueMarkup
from dyn_cli.processing.parsers.call_writer import ToolCallWriter
from dyn_cli.processing.parsers.literals import XML_ESCAPES, read_escape, read_literal
from dyn_cli.processing.parsers.markup import (
    Atoms,
    accept_markup,
    compile_markup,
    fill_name,
    find_marker,
    get_leading_space,
    get_trailing_space,
    has_tag,
    skip_markup,
)
from dyn_cli.processing.parsers.reader import MalformedOutput, Scan, TextReader, TextSink
from dyn_cli.processing.parsers.schema_types import ValueSchema, convert_value
from dyn_cli.processing.parsers.values import dump_json

_MAX_DEPTH = 64
_MAX_KEY_CHARS = 256
_NOT_NESTED = object()


class ArgumentStart(NamedTuple):
    """An argument's key, and the markup in which its value is written."""

    key: str
    value: ValueMarkup

    @property
    def closer(self) -> str:
        return self.value.after.replace("$key", self.key)


def match_argument_start(
    reader: TextReader, markup: ArgumentMarkup, lead: str, declared_keys: Collection[str] = ()
) -> Scan[ArgumentStart | None]:
    """Consume `lead` and an argument up to its value, or consume nothing and return None.

    A key in `declared_keys` may have characters that would end any other key.
    """
    start = reader.mark()
    if (yield from accept_markup(reader, compile_markup(lead + markup.before_key))):
        key_pattern, values = _compile_argument_start(markup)
        yield from reader.read_whitespace()
        key = yield from _read_key(reader, key_pattern, declared_keys)
        is_closing_tag = key.startswith("/") and markup.before_key.endswith("<")
        for value in values if 0 < len(key) <= _MAX_KEY_CHARS and not is_closing_tag else ():
            if (yield from accept_markup(reader, compile_markup(value.before))):
                yield from reader.accept_exact(get_trailing_space(value.before))
                return ArgumentStart(key, value)
    reader.rewind(start)
    return None


def _read_key(
    reader: TextReader, pattern: re.Pattern[str], declared_keys: Collection[str]
) -> Scan[str]:
    unusual = [key for key in declared_keys if not pattern.fullmatch(key)]
    for key in sorted(unusual, key=len, reverse=True):
        if (yield from reader.accept_exact(key)):
            return key
    return (yield from reader.read_run(pattern)).strip()


@cache
def _compile_argument_start(markup: ArgumentMarkup) -> tuple[re.Pattern[str], list[ValueMarkup]]:
    """Return the pattern for a key, and the ways to write a value, the most specific first."""
    excluded = "<>\n" + "".join(value.before.strip()[:1] for value in markup.values)
    if not has_tag(compile_markup(markup.before_key)):  # Otherwise any prose would pass for a key.
        excluded += " \t,'\"()[]{}"
    values = sorted(markup.values, key=lambda value: -len(value.before.strip()))
    return re.compile(f"[^{re.escape(excluded)}]*"), values


class TaggedArgumentsParser:
    """Reads the arguments of one call, and writes them as a JSON object."""

    def __init__(
        self,
        reader: TextReader,
        call: ToolCallWriter,
        markup: CallMarkup,
        is_at_next_call: Callable[[], Scan[bool]],
    ) -> None:
        assert markup.arguments
        self._reader = reader
        self._call = call
        self._markup = markup
        self._arguments = markup.arguments
        self._is_at_next_call = is_at_next_call
        self._schema = ValueSchema.from_root(call.schema)
        self._declared_keys = self._schema.keys
        closer = compile_markup(markup.arguments.end + markup.after_arguments)
        self._call_closer = fill_name(closer, call.name)

    def scan(self) -> Scan[None]:
        """Read up to the call's `after_arguments`, or raise `MalformedOutput`."""
        reader, markup = self._reader, self._arguments
        argument = yield from self._match_argument(markup.start)
        if argument is None:
            closer = compile_markup(markup.empty + self._markup.after_arguments)
            if not (yield from self._is_part_next(closer)):
                raise MalformedOutput
            yield from skip_markup(reader, compile_markup(markup.empty))
        while argument:
            yield from self._scan_value(argument)
            argument = yield from self._match_argument(markup.separator)
            if argument is None:
                yield from self._scan_end_of_arguments()
        self._call.close_object()

    def _match_argument(self, lead: str) -> Scan[ArgumentStart | None]:
        return match_argument_start(self._reader, self._arguments, lead, self._declared_keys)

    def _scan_end_of_arguments(self) -> Scan[None]:
        """Check that no argument is lost: the call must close here, or the model has stopped."""
        reader = self._reader
        yield from accept_markup(reader, compile_markup(self._arguments.separator))
        if not (
            (yield from self._is_part_next(self._call_closer))
            or (yield from self._is_at_next_call())
            or ((yield from reader.is_at_end()) and not reader.cut_off)
        ):
            if reader.cut_off:  # What is left is the beginning of the next argument.
                yield from reader.stream_until((), _discard)
            raise MalformedOutput
        yield from skip_markup(reader, compile_markup(self._arguments.end))

    def _scan_value(self, argument: ArgumentStart) -> Scan[None]:
        call, markup = self._call, argument.value
        schema = self._schema.get_property(argument.key)
        types = _narrow_types(schema, markup)
        if types == {"string"}:  # The type is certain, so the value can stream.
            call.write_key(argument.key)
            call.write('"')
            yield from self._stream_text(argument, call.write_escaped)
            call.write('"')
            return
        if not (markup.after.strip() or "string" in markup.types):
            value = yield from read_literal(self._reader, self._arguments.quote)
            call.write_key(argument.key)  # Until here, a first argument could still be prose.
        else:
            call.write_key(argument.key)
            value = yield from self._read_nested(argument, schema, depth=0)
        if value is _NOT_NESTED:
            pieces: list[str] = []
            yield from self._stream_text(argument, pieces.append)
            value = convert_value("".join(pieces), types)
        call.write(dump_json(value))

    def _read_nested(self, argument: ArgumentStart, schema: ValueSchema, depth: int) -> Scan[Any]:
        """Read an array or object that is written as nested tags, or return `_NOT_NESTED`."""
        reader, markup = self._reader, self._arguments
        if depth > _MAX_DEPTH:
            raise MalformedOutput
        members: list[tuple[str, Any]] = []
        is_array = "array" in schema.types or "object" not in schema.types
        while markup.array_item and schema.types != {"string"}:
            member = yield from match_argument_start(reader, markup, "")
            if member is None:
                break
            is_array &= member.key == markup.array_item
            inner = schema.get_items() if is_array else schema.get_property(member.key)
            value = yield from self._read_nested(member, inner, depth + 1)
            if value is _NOT_NESTED:
                pieces: list[str] = []
                if not (yield from reader.stream_until((member.closer,), pieces.append)):
                    raise MalformedOutput
                value = convert_value("".join(pieces), inner.types)
            members.append((member.key, value))
        if not members:
            return _NOT_NESTED
        if not (yield from reader.accept(argument.closer.strip())):
            raise MalformedOutput
        return [value for _, value in members] if is_array else dict(members)

    def _stream_text(self, argument: ArgumentStart, sink: TextSink) -> Scan[None]:
        """Stream a value's text to `sink`, and consume the markup that closes it."""
        reader, escaping = self._reader, argument.value.escaping
        escapes = {"none": (), "backslash": ("\\",), "xml": tuple(XML_ESCAPES)}[escaping]
        markers = (*self._list_end_markers(argument), *escapes)
        has_inner_closer = False
        while marker := (yield from reader.stream_up_to(markers, sink)):
            if marker in escapes:
                yield from reader.accept_exact(marker)
                sink(XML_ESCAPES.get(marker) or (yield from read_escape(reader)))
                continue
            if (yield from self._accept_end_of_value(argument, has_inner_closer)):
                return
            if escaping == "backslash" and marker == argument.closer and not reader.cut_off:
                raise MalformedOutput  # The string has ended, and an expression goes on.
            has_inner_closer = True
            start = reader.mark()
            yield from reader.accept_exact(marker)
            if marker.isspace():  # The rest of this whitespace would only fail in the same way.
                yield from reader.read_whitespace()
            sink(reader.get_text_since(start))
        if argument.closer.strip() or reader.cut_off:
            raise MalformedOutput

    def _list_end_markers(self, argument: ArgumentStart) -> list[str]:
        """Return the texts at which a value may end, with and without the padding before them."""
        markup, closer = self._arguments, argument.closer
        next_argument = markup.separator + markup.before_key
        call_end = markup.end + self._markup.after_arguments
        padding = get_leading_space(closer)
        if not closer.strip():
            markers = [find_marker(next_argument), find_marker(call_end)]
            return [*markers, *(padding + marker for marker in markers if padding)]
        markers = [find_marker(closer), padding + find_marker(closer)]
        # A model may forget the closer, which shows only if a tag comes next.
        if has_tag(compile_markup(call_end)[:1]):
            line_break = padding or get_leading_space(call_end)
            markers += [find_marker(call_end), line_break + find_marker(call_end)]
        if has_tag(compile_markup(next_argument)[:1]):
            line_break = padding or get_leading_space(next_argument)
            markers.append(line_break + find_marker(next_argument))
        return markers

    def _accept_end_of_value(self, argument: ArgumentStart, has_inner_closer: bool) -> Scan[bool]:
        """If the value ends here, consume its closer. Otherwise consume nothing."""
        reader, start = self._reader, self._reader.mark()
        closer = argument.closer.strip()
        # The closer may contain the key, which is why it is compared as text and not as atoms.
        is_closed = not closer or (yield from reader.accept(closer))
        if not is_closed:
            reader.rewind(start)
        end = reader.mark()
        if is_closed:
            # The first quotation mark in a string is rarely an inner one, which come in pairs.
            is_likely = closer[-1:] in ("'", '"') and not has_inner_closer
            is_end = yield from self._is_after_value(closer, is_likely=is_likely)
            is_end |= reader.cut_off  # The token limit fell inside the markup that would tell.
        else:
            is_end = yield from self._is_after_unclosed_value()
        reader.rewind(end if is_end else start)
        return is_end

    def _is_after_value(self, closer: str, *, is_likely: bool) -> Scan[bool]:
        """Return whether the markup that follows a value comes next. This moves the reader."""
        reader, markup = self._reader, self._arguments
        following = yield from self._match_argument(markup.separator)
        if following:
            is_marked = has_tag(compile_markup(closer + markup.before_key))
            return is_marked or is_likely or self._is_expected(following.key)
        yield from accept_markup(reader, compile_markup(markup.separator))
        found = yield from skip_markup(reader, self._call_closer)
        if (yield from self._is_after_call(found, is_likely=is_likely and bool(found))):
            return True
        if not found:
            return False
        # The model either left out part of the closing markup, or is quoting it. In the second
        # case, the value's real closer is still to come.
        return bool(closer and not (yield from reader.stream_up_to((closer,), _discard)))

    def _is_after_unclosed_value(self) -> Scan[bool]:
        """Return whether the model has left out a value's closer. This moves the reader."""
        reader, markup = self._reader, self._arguments
        following = yield from self._match_argument(markup.separator)
        if following:
            return self._is_expected(following.key)
        if not (yield from skip_markup(reader, self._call_closer)):
            return False
        return (yield from self._is_after_call(()))

    def _is_after_call(self, closer_found: Atoms, *, is_likely: bool = False) -> Scan[bool]:
        """Return whether the call has clearly ended, given how much of its closer was found."""
        is_whole = closer_found == self._call_closer and has_tag(closer_found)
        if is_whole and (len(closer_found) > 1 or not self._markup.end):
            return True
        if (yield from self._is_at_next_call()):
            return True
        end_found = yield from skip_markup(self._reader, compile_markup(self._markup.end))
        if has_tag(end_found) or (is_likely and (end_found or not self._markup.end)):
            return True
        return (yield from self._reader.is_at_end())

    def _is_expected(self, key: str) -> bool:
        keys = self._declared_keys
        return key not in self._call.keys and (key in keys or not keys)

    def _is_part_next(self, atoms: Atoms) -> Scan[bool]:
        """Return whether the model wrote any of this markup next, without consuming it."""
        start = self._reader.mark()
        found = yield from skip_markup(self._reader, atoms)
        self._reader.rewind(start)
        # At the token limit, the beginning of a closer may as well be that of another argument.
        return found == atoms or (bool(found) and not self._reader.cut_off)


def _narrow_types(schema: ValueSchema, markup: ValueMarkup) -> set[str]:
    """Return the types that a value may have. What the markup says outranks the schema."""
    if markup.types == ("string",):
        # Some templates teach models to put even numbers between plain quotation marks.
        may_be_mistyped = markup.after in ("'", '"') and "string" not in schema.types
        return schema.types if may_be_mistyped and schema.types else {"string"}
    if "string" in markup.types:
        return schema.types
    return schema.types & {*markup.types} or {*markup.types}


def _discard(_text: str) -> None:
    pass
