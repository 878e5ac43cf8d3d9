"""Checks a tool call's arguments while they stream.

Anthropic's SDKs parse the arguments after every piece, and raise an exception as soon as they
cannot be the start of valid JSON. A model's slip must therefore never reach the client.
"""

import re
from typing import Literal

from dyn_cli.processing.parsers.reader import MalformedOutput
from dyn_cli.processing.parsers.values import load_json

_Expected = Literal["object", "key", "colon", "value", "comma"]

_STRING_RUN = re.compile(
    r"""(?: [^"\\\x00-\x1f]+
          | \\["\\/bfnrt]
          | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
          | \\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}  # a surrogate pair
        )*+""",
    re.VERBOSE,
)
# A number or keyword counts only once the character after it shows that it is complete.
_TOKEN = re.compile(r"""[ \t\r\n]*+([{}\[\]:,"]|[\w.+-]++(?=.))""", re.DOTALL)
_MAX_PENDING_CHARS = 1024
_MAX_DEPTH = 128  # the Python SDK's parser has a limit of 200


class JsonPrefixChecker:
    """Releases the text of a JSON object for as long as it is valid, in linear time.

    Nothing is released until the object's first value has begun, because a call that has started
    cannot be taken back, and most slips show by then. The closing brace is never released, so a
    client cannot take the arguments to be complete before the caller has checked the whole call.
    """

    def __init__(self) -> None:
        self._pending = ""
        self._closers: list[str] = []
        self._expected: _Expected = "object"
        self._may_close = False
        self._in_string = False
        self._has_value = False
        self._valid = ""  # checked, but not released yet

    def feed(self, piece: str) -> str:
        """Return the further text that is now known to be valid."""
        is_in_value = self._in_string and self._has_value and not self._pending
        if is_in_value and _STRING_RUN.fullmatch(piece):  # most pieces lie inside one string
            return piece
        if len(self._pending) > _MAX_PENDING_CHARS:  # stuck at an error, so stop reading it again
            return ""
        text, position = self._pending + piece, 0
        while True:
            end = self._read_next(text, position)
            if end == position:
                break
            position = end
        self._pending = text[position:]
        self._valid += text[:position]
        if not self._has_value:
            return ""
        released, self._valid = self._valid, ""
        return released

    def _read_next(self, text: str, position: int) -> int:
        """Return the end of the next token or run of string, or `position` if it is not valid."""
        if not self._in_string:
            token = _TOKEN.match(text, position)
            return token.end() if token and self._accept(token[1]) else position
        if text.startswith('"', position):
            self._in_string = False
            return position + 1
        run = _STRING_RUN.match(text, position)
        return run.end() if run else position

    def _accept(self, token: str) -> bool:
        """Advance past a token, unless the grammar does not allow it here."""
        is_value = self._expected == "value"
        match self._expected, token:
            case ("object" | "value", "{") | ("value", "[") if len(self._closers) < _MAX_DEPTH:
                self._closers.append("}" if token == "{" else "]")
                self._expected = "key" if token == "{" else "value"
            case _, "}" | "]" if self._may_close and self._closers[1:][-1:] == [token]:
                self._closers.pop()
                self._expected = "comma"
            case "key" | "value", '"':
                self._in_string = True
                self._expected = "colon" if self._expected == "key" else "comma"
            case "colon", ":":
                self._expected = "value"
            case "comma", ",":
                self._expected = "key" if self._closers[-1] == "}" else "value"
            case "value", _ if _is_scalar(token):
                self._expected = "comma"
            case _:
                return False
        self._has_value |= is_value
        self._may_close = self._expected == "comma" or token in ("{", "[")
        return True


def _is_scalar(token: str) -> bool:
    try:
        load_json(token)
    except MalformedOutput:
        return False
    return True
