"""Calls whose arguments the model writes as JSON."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dyn_cli.processing.parsing.parts import Call
from dyn_cli.processing.parsing.reader import Malformed, Reader, Scan, Sink

_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_BRACKETS = re.compile(r"[\s\w.+,:-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


@dataclass(frozen=True, slots=True)
class JsonObject:
    """`{"name": "f", "arguments": {...}}`, with its keys in any order."""

    start: str = "{"

    def scan(self, reader: Reader, call: Call) -> Scan[None]:
        arguments = "{}"
        yield from reader.expect("{")
        while True:
            key = load((yield from _value(reader)))
            yield from reader.expect(":")
            yield from reader.space()
            if key == "name":
                call.set_name(load((yield from _value(reader))))
            elif key not in ("arguments", "parameters"):
                yield from _value(reader)
            elif call.name and (yield from reader.peek()) == "{":
                yield from stream_arguments(reader, call)
                yield from _skip_other_keys(reader)
                return
            else:
                arguments = _as_object((yield from _value(reader)))
            if not (yield from reader.accept(",")):
                break
        yield from reader.expect("}")
        if not call.name:
            raise Malformed
        call.write(arguments)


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
        raise Malformed
    call.write("".join(written))

    def write(text: str) -> None:
        written.append(text)
        call.write(text)

    yield from _brackets(reader, write, depth=1)
    load("".join(written))


def load(text: str) -> Any:
    """Strict JSON, since clients will parse what is passed on."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # lone surrogates, 1e999
    except (ValueError, RecursionError) as error:
        raise Malformed from error
    return value


def _as_object(text: str) -> str:
    """Models also write their arguments as null, or as JSON inside a string."""
    if isinstance(value := load(text), str):
        value = load(text := value or "{}")
    if value is None:
        return "{}"
    if not isinstance(value, dict):
        raise Malformed
    return text


def _skip_other_keys(reader: Reader) -> Scan[None]:
    """The call is whole by now, so a missing brace does not undo it."""
    with suppress(Malformed):
        while (yield from reader.accept(",")):
            yield from _value(reader)
            yield from reader.expect(":")
            yield from _value(reader)
        yield from reader.accept("}")


def _value(reader: Reader) -> Scan[str]:
    yield from reader.space()
    if (yield from reader.peek()) not in ("{", "[", '"'):
        return (yield from reader.word(_SCALAR))
    parts: list[str] = []
    yield from _brackets(reader, parts.append, depth=0)
    return "".join(parts)


def _brackets(reader: Reader, sink: Sink, depth: int) -> Scan[None]:
    while True:
        yield from reader.span(_BETWEEN_BRACKETS, sink)
        mark = yield from reader.peek()
        if mark not in ("{", "[", "}", "]", '"'):
            raise Malformed
        sink((yield from reader.character()))
        if mark == '"':
            yield from _rest_of_string(reader, sink)
        else:
            depth += 1 if mark in "{[" else -1
        if not depth:
            return


def _rest_of_string(reader: Reader, sink: Sink) -> Scan[None]:
    while True:
        # Models put raw newlines in strings, which clients' parsers refuse.
        yield from reader.span(_IN_STRING, lambda text: sink(text.translate(_CONTROL_ESCAPES)))
        if not (mark := (yield from reader.character())):
            raise Malformed
        sink(mark)
        if mark == '"':
            return
        sink((yield from reader.character()))
