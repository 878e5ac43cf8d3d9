"""Parses tool calls whose arguments the model writes as JSON."""

import json
import re
from dataclasses import dataclass

from dyn_cli.processing.parsers.call_writer import ToolCallWriter
from dyn_cli.processing.parsers.literals import read_literal, read_scalar
from dyn_cli.processing.parsers.reader import MalformedOutput, Scan, TextReader, TextSink
from dyn_cli.processing.parsers.values import dump_json, load_json

_BETWEEN_BRACKETS = re.compile(r"[\s\w.+,:-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


@dataclass(frozen=True, slots=True)
class JsonCallKeys:
    """The keys of a call that is one JSON object, such as `{"name": "f", "arguments": {...}}`."""

    name: frozenset[str]
    arguments: frozenset[str]
    ignored: frozenset[str]


def scan_call_object(reader: TextReader, call: ToolCallWriter, keys: JsonCallKeys) -> Scan[None]:
    """Read the rest of a call's object after its opening brace, with the keys in any order."""
    arguments, has_unknown_keys = None, False
    while True:
        key = load_json((yield from _read_value(reader)))
        if not isinstance(key, str):
            raise MalformedOutput
        yield from reader.expect(":")
        yield from reader.read_whitespace()
        if key in keys.name:
            call.set_name(load_json((yield from _read_value(reader))))
        elif key not in keys.arguments:
            has_unknown_keys |= key not in keys.ignored
            yield from _read_value(reader)
        elif call.name and (yield from reader.peek()) == "{":
            yield from stream_arguments(reader, call)
            yield from _skip_remaining_keys(reader)
            return
        else:  # The arguments precede the name, or are not an object, so they cannot stream.
            arguments = _coerce_to_object((yield from _read_value(reader)))
        if not (yield from reader.accept(",")):
            break
    yield from reader.expect("}")
    # An unknown key may hold the arguments, and a call without them would be wrong.
    if not call.name or (has_unknown_keys and arguments is None):
        raise MalformedOutput
    call.write(arguments or "{}")


def stream_arguments(reader: TextReader, call: ToolCallWriter) -> Scan[None]:
    """Stream one JSON object into `call`, and raise `MalformedOutput` if it is invalid.

    The model's spacing is kept, so that the next turn's prompt repeats the same tokens and hits
    the prefix cache.
    """
    start = reader.mark()
    yield from reader.expect("{")
    written = ["{", (yield from reader.read_whitespace())]
    if (yield from reader.peek()) == "'":  # Some templates print a Python dict, and teach that.
        reader.rewind(start)
        call.write(dump_json((yield from read_literal(reader, quote=""))))
        return
    if (yield from reader.peek()) not in ('"', "}"):
        raise MalformedOutput
    call.write("".join(written))

    def write(text: str) -> None:
        written.append(text)
        call.write(text)

    yield from _stream_nested(reader, write, depth=1)
    load_json("".join(written))


def stream_value(reader: TextReader, sink: TextSink) -> Scan[None]:
    """Stream one JSON value to `sink`. This finds the value's end, but does not validate it."""
    yield from reader.read_whitespace()
    if (yield from reader.peek()) in ("{", "[", '"'):
        yield from _stream_nested(reader, sink, depth=0)
    else:
        sink((yield from read_scalar(reader)))


def _read_value(reader: TextReader) -> Scan[str]:
    pieces: list[str] = []
    yield from stream_value(reader, pieces.append)
    return "".join(pieces)


def _coerce_to_object(text: str) -> str:
    """Return arguments as a JSON object. Models also write `null`, or JSON inside a string."""
    value = load_json(text)
    if isinstance(value, str):
        text = value or "{}"
        value = load_json(text)
    if value is None:
        return "{}"
    if not isinstance(value, dict):
        raise MalformedOutput
    return text


def _skip_remaining_keys(reader: TextReader) -> Scan[None]:
    """Consume the rest of a call's object, unless it is not JSON.

    The name and arguments are complete by now, so an error here does not invalidate the call.
    """
    start = reader.mark()
    try:
        while (yield from reader.accept(",")):
            yield from _read_value(reader)
            yield from reader.expect(":")
            yield from _read_value(reader)
        yield from reader.accept("}")
    except MalformedOutput:
        reader.rewind(start)


def _stream_nested(reader: TextReader, sink: TextSink, depth: int) -> Scan[None]:
    """Stream strings and brackets until no bracket is open. `depth` brackets are open already."""
    while True:
        yield from reader.stream_run(_BETWEEN_BRACKETS, sink)
        delimiter = yield from reader.peek()
        if delimiter not in ("{", "[", "}", "]", '"'):
            raise MalformedOutput
        sink((yield from reader.read_character()))
        if delimiter == '"':
            yield from _stream_rest_of_string(reader, sink)
        else:
            depth += 1 if delimiter in "{[" else -1
        if not depth:
            return


def _stream_rest_of_string(reader: TextReader, sink: TextSink) -> Scan[None]:
    while True:
        # Models put raw newlines in strings, which clients' JSON parsers reject.
        yield from reader.stream_run(
            _IN_STRING, lambda text: sink(text.translate(_CONTROL_ESCAPES))
        )
        delimiter = yield from reader.read_character()
        if not delimiter:
            raise MalformedOutput
        sink(delimiter)
        if delimiter == '"':
            return
        sink((yield from reader.read_character()))  # The character after a backslash.
