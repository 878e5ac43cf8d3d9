"""Calls written as Python: `f(city="Oslo", days=2)`."""

import re
from dataclasses import dataclass

from dyn_cli.processing.parsers.parts import Call
from dyn_cli.processing.parsers.reader import MalformedOutput, Reader, Scan
from dyn_cli.processing.parsers.values import load_python, quote

_KEY = re.compile(r"[\w-]*")
_PLAIN = re.compile(r"""[^'"()\[\]{},]*""")
_IN_STRING = re.compile(r"""[^'"\\]*""")


@dataclass(frozen=True, slots=True)
class PythonCall:
    """Each argument is sent once it is whole, since its escapes must be translated."""

    start: str = ""

    def scan(self, reader: Reader, call: Call) -> Scan[None]:
        yield from call.read_name(reader)
        yield from reader.expect("(")
        while not (yield from reader.accept(")")):
            key = yield from reader.word(_KEY)
            yield from reader.expect("=")
            value = quote(load_python((yield from _literal(reader))))
            call.write_key(quote(key))
            call.write(value)
            yield from reader.accept(",")
        call.close_keys()


def _literal(reader: Reader) -> Scan[str]:
    """The source of one value, up to the comma or bracket after it."""
    parts: list[str] = []
    depth = 0
    while True:
        yield from reader.span(_PLAIN, parts.append)
        if not (mark := (yield from reader.peek())):
            raise MalformedOutput
        if not depth and mark in ",)]}":
            return "".join(parts)
        if mark in "'\"":
            parts.append((yield from _string(reader, mark)))
        else:
            parts.append((yield from reader.character()))
            depth += (mark in "([{") - (mark in ")]}")


def _string(reader: Reader, mark: str) -> Scan[str]:
    closer = mark * 3 if (yield from reader.sees(mark * 3)) else mark
    yield from reader.take(closer)
    parts = [closer]
    while True:
        yield from reader.span(_IN_STRING, parts.append)
        if (yield from reader.take(closer)):
            return "".join([*parts, closer]).replace("\n", "\\n")
        if not (character := (yield from reader.character())):
            raise MalformedOutput
        parts.append(
            character + (yield from reader.character()) if character == "\\" else character
        )
