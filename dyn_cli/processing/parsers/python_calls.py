"""Parses tool calls that the model writes as Python, such as `f(city="Oslo", days=2)`."""

import re
from dataclasses import dataclass

from dyn_cli.processing.parsers.reader import MalformedOutput, Scan, TextReader
from dyn_cli.processing.parsers.tool_calls import ToolCallWriter
from dyn_cli.processing.parsers.values import dump_json, load_python

_KEY = re.compile(r"[\w-]*")
_BETWEEN_DELIMITERS = re.compile(r"""[^'"()\[\]{},]*""")
_IN_STRING = re.compile(r"""[^'"\\]*""")


@dataclass(frozen=True, slots=True)
class PythonCallSyntax:
    """A call with keyword arguments whose values are Python literals.

    An argument is emitted only when it is complete, because it must be translated to JSON.
    """

    start: str = ""

    def scan(self, reader: TextReader, call: ToolCallWriter) -> Scan[None]:
        yield from call.read_name(reader)
        yield from reader.expect("(")
        while not (yield from reader.accept(")")):
            key = yield from reader.read_run(_KEY)
            yield from reader.expect("=")
            value = load_python((yield from _read_literal(reader)))
            call.write_key(key)
            call.write(dump_json(value))
            yield from reader.accept(",")
        call.close_object()


def _read_literal(reader: TextReader) -> Scan[str]:
    """Return the source of one value, up to the comma or bracket that follows it."""
    pieces: list[str] = []
    depth = 0
    while True:
        yield from reader.stream_run(_BETWEEN_DELIMITERS, pieces.append)
        delimiter = yield from reader.peek()
        if not delimiter:
            raise MalformedOutput
        if not depth and delimiter in ",)]}":
            return "".join(pieces)
        if delimiter in "'\"":
            pieces.append((yield from _read_string(reader, delimiter)))
            continue
        pieces.append((yield from reader.read_character()))
        if delimiter in "([{":
            depth += 1
        elif delimiter in ")]}":
            depth -= 1


def _read_string(reader: TextReader, quote: str) -> Scan[str]:
    """Return the source of one string literal, with any raw newlines escaped."""
    delimiter = quote * 3 if (yield from reader.is_next(quote * 3)) else quote
    yield from reader.accept_exact(delimiter)
    pieces = [delimiter]
    while True:
        yield from reader.stream_run(_IN_STRING, pieces.append)
        if (yield from reader.accept_exact(delimiter)):
            return "".join([*pieces, delimiter]).replace("\n", "\\n")
        character = yield from reader.read_character()
        if not character:
            raise MalformedOutput
        pieces.append(character)
        if character == "\\":
            pieces.append((yield from reader.read_character()))
