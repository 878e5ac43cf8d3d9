"""Reads argument values that are literals of JSON or Python, and the escapes in their strings."""

import re
from typing import Any

from dyn_cli.processing.parsers.reader import MalformedOutput, Scan, TextReader
from dyn_cli.processing.parsers.values import dump_json, load_python

XML_ESCAPES = {
    "&lt;": "<",
    "&gt;": ">",
    "&amp;": "&",
    "&quot;": '"',
    "&#34;": '"',
    "&apos;": "'",
    "&#39;": "'",
}
_BACKSLASH_ESCAPES = dict(zip("\\'\"/abfnrtv", "\\'\"/\a\b\f\n\r\t\v", strict=True))
_OCTAL_DIGITS = "01234567"
_HEX_DIGITS_BY_ESCAPE = {"x": 2, "u": 4, "U": 8}
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(
    r"[+-]?(0x[\da-fA-F]+|[\d.]+(_\d+)*([eE][+-]?\d+)?)|[Tt]rue|[Ff]alse|null|None"
)
_BETWEEN_DELIMITERS = re.compile(r"""[^'"<()\[\]{},]*""")
_IN_STRING = re.compile(r"""[^'"\\]*""")
_BARE_KEY = re.compile(r"\A\s*([^:]*[^:\s])\s*:")


def read_literal(reader: TextReader, quote: str) -> Scan[Any]:
    """Read one literal, and return its value.

    `quote` is the model's own quotation mark, or "". A format that has one leaves keys unquoted.
    """
    yield from reader.read_whitespace()
    for raw_start in ('r"', "r'"):
        if (yield from reader.is_next(raw_start)):
            yield from reader.read_character()
            return load_python("r" + (yield from _read_string(reader, raw_start[1])))
    source = [(yield from read_scalar(reader))]
    depth = 0
    while depth or not any(source):
        delimiter = yield from reader.peek()
        if quote and (yield from reader.accept_exact(quote)):
            pieces: list[str] = []
            if not (yield from reader.stream_until((quote,), pieces.append)):
                raise MalformedOutput
            source.append(dump_json("".join(pieces)))
        elif delimiter in ("'", '"'):
            source.append((yield from _read_string(reader, delimiter)))
        elif delimiter in ("(", "[", "{") or (depth and delimiter in (")", "]", "}", ",")):
            source.append((yield from reader.read_character()))
            depth += (delimiter in "([{") - (delimiter in ")]}")
        else:
            raise MalformedOutput
        if depth:
            run = yield from reader.read_run(_BETWEEN_DELIMITERS)
            if quote and delimiter in "{,":
                run = _BARE_KEY.sub(lambda key: f"{dump_json(key[1])}:", run)
            source.append(run)
    return load_python("".join(source))


def read_scalar(reader: TextReader) -> Scan[str]:
    """Consume and return a number or a keyword, or return "" if none comes next."""
    start = reader.mark()
    found = _SCALAR.match((yield from reader.read_run(_WORD)))
    scalar = found[0] if found else ""
    reader.rewind(start + len(scalar))  # Some formats put nothing before the next key.
    return scalar


def read_escape(reader: TextReader) -> Scan[str]:
    """Read what follows a backslash in a JSON or Python string, and return what it stands for."""
    letter = yield from reader.read_character()
    if letter and letter in _OCTAL_DIGITS:
        while len(letter) < 3 and ((yield from reader.peek()) or " ") in _OCTAL_DIGITS:
            letter += yield from reader.read_character()
        return chr(int(letter, 8))
    if letter not in _HEX_DIGITS_BY_ESCAPE:  # As in Python, an unknown escape keeps its backslash.
        return _BACKSLASH_ESCAPES.get(letter, f"\\{letter}")
    start = reader.mark()
    escapes = f"\\{letter}{(yield from _read_characters(reader, _HEX_DIGITS_BY_ESCAPE[letter]))}"
    if re.fullmatch(r"\\u[dD][89abAB]..", escapes):  # The first half of a surrogate pair.
        escapes += yield from _read_characters(reader, len(escapes))
    try:
        return str(load_python(f'"{escapes}"'))
    except MalformedOutput:
        reader.rewind(start)
        return f"\\{letter}"


def _read_characters(reader: TextReader, count: int) -> Scan[str]:
    text = ""
    for _ in range(count):
        text += yield from reader.read_character()
    return text


def _read_string(reader: TextReader, quote: str) -> Scan[str]:
    """Return the source of one string literal, with any raw line breaks escaped."""
    delimiter = quote * 3 if (yield from reader.is_next(quote * 3)) else quote
    yield from reader.accept_exact(delimiter)
    pieces = [delimiter]
    while True:
        yield from reader.stream_run(_IN_STRING, pieces.append)
        if (yield from reader.accept_exact(delimiter)):
            return "".join([*pieces, delimiter]).replace("\n", "\\n").replace("\r", "\\r")
        character = yield from reader.read_character()
        if not character:
            raise MalformedOutput
        pieces.append(character)
        if character == "\\":
            pieces.append((yield from reader.read_character()))
