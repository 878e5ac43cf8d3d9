"""Calls whose arguments the model writes as JSON."""

import json
import re
from dataclasses import dataclass

from dyn_cli.processing.parsers.parts import Call
from dyn_cli.processing.parsers.reader import MalformedOutput, Reader, Scan, TextSink
from dyn_cli.processing.parsers.values import load_json

_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_BRACKETS = re.compile(r"[\s\w.+,:-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


@dataclass(frozen=True, slots=True)
class JsonObject:
    """`{"name": "f", "arguments": {...}}`, with its keys in any order."""

    start: str = "{"

    def scan(self, reader: Reader, call: Call) -> Scan[None]:
        arguments, has_strays = None, False
        yield from reader.expect("{")
        while True:
            key = load_json((yield from _value(reader)))
            yield from reader.expect(":")
            yield from reader.space()
            if key == "name":
                call.set_name(load_json((yield from _value(reader))))
            elif key not in ("arguments", "parameters"):
                has_strays |= key not in ("id", "type")
                yield from _value(reader)
            elif call.name and (yield from reader.peek()) == "{":
                yield from stream_arguments(reader, call)
                call.leftover = yield from _other_keys(reader)
                return
            else:
                arguments = _as_object((yield from _value(reader)))
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("}")
        if not call.name or (has_strays and arguments is None):  # they may be the arguments
            raise MalformedOutput
        call.write(arguments or "{}")


@dataclass(frozen=True, slots=True)
class NameThenJson:
    """A bare name between literals, then the arguments."""

    start: str = ""
    between: tuple[str, ...] = ()
    """Each of these may follow the name."""

    def scan(self, reader: Reader, call: Call) -> Scan[None]:
        yield from reader.expect(self.start)
        yield from call.read_name(reader)
        for literal in self.between:
            yield from reader.accept(literal)
        yield from stream_arguments(reader, call)


def stream_arguments(reader: Reader, call: Call) -> Scan[None]:
    """Passes one object on as the model wrote it, so that the next turn has the same tokens."""
    yield from reader.expect("{")
    written = ["{", (yield from reader.space())]
    if (yield from reader.peek()) not in ('"', "}"):
        raise MalformedOutput
    call.write("".join(written))

    def write(text: str) -> None:
        written.append(text)
        call.write(text)

    yield from _brackets(reader, write, depth=1)
    load_json("".join(written))


def _as_object(text: str) -> str:
    """Models also write their arguments as null, or as JSON inside a string."""
    if isinstance(value := load_json(text), str):
        value = load_json(text := value or "{}")
    if value is None:
        return "{}"
    if not isinstance(value, dict):
        raise MalformedOutput
    return text


def _other_keys(reader: Reader) -> Scan[str]:
    """The call is whole by now, so nothing here undoes it. Returns what was read and is no key."""
    reader.start_recording()
    try:
        while (yield from reader.accept(",")):
            yield from _value(reader)
            yield from reader.expect(":")
            yield from _value(reader)
        yield from reader.accept("}")
    except MalformedOutput:
        return reader.stop_recording()
    return ""


def stream_value(reader: Reader, sink: TextSink) -> Scan[None]:
    """Finds the end of one JSON value, and does not check it."""
    yield from reader.space()
    if (yield from reader.peek()) in ("{", "[", '"'):
        yield from _brackets(reader, sink, depth=0)
    else:
        yield from reader.span(_SCALAR, sink)


def _value(reader: Reader) -> Scan[str]:
    parts: list[str] = []
    yield from stream_value(reader, parts.append)
    return "".join(parts)


def _brackets(reader: Reader, sink: TextSink, depth: int) -> Scan[None]:
    while True:
        yield from reader.span(_BETWEEN_BRACKETS, sink)
        mark = yield from reader.peek()
        if mark not in ("{", "[", "}", "]", '"'):
            raise MalformedOutput
        sink((yield from reader.character()))
        if mark == '"':
            yield from _rest_of_string(reader, sink)
        else:
            depth += 1 if mark in "{[" else -1
        if not depth:
            return


def _rest_of_string(reader: Reader, sink: TextSink) -> Scan[None]:
    while True:
        # Models put raw newlines in strings, which clients' parsers refuse.
        yield from reader.span(_IN_STRING, lambda text: sink(text.translate(_CONTROL_ESCAPES)))
        if not (mark := (yield from reader.character())):
            raise MalformedOutput
        sink(mark)
        if mark == '"':
            return
        sink((yield from reader.character()))
