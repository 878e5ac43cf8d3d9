"""OpenAI's `custom` tools, whose input is free text instead of a JSON object.

Chat templates know only functions, so the model sees a function with one string parameter, `input`.
The client gets that string's value.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dyn_cli.frontend.protocols.common.chat import build_type_error
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.validation import Json
from dyn_cli.processing.parsers.reader import MalformedOutput
from dyn_cli.processing.parsers.values import load_json

CUSTOM_TOOL_PARAMETERS: Json = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
    "required": ["input"],
}

_FORMAT_TYPES = {"text": "no other field", "grammar": "a syntax and a definition"}
_INPUT_START = re.compile(r'\s{0,16}\{\s{0,16}"input"\s{0,16}:\s{0,16}"')
_MAX_INPUT_START_CHARS = 80
_STRING_CHARACTERS = re.compile(r'(?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_UNICODE_ESCAPE_CHARS = len(r"\u0000")
_SURROGATE = re.compile("[\ud800-\udfff]")


def describe_custom_tool(
    tool: Mapping[Any, object], path: str, validator: FieldValidator
) -> object:
    """Return the description that the model sees, which includes any grammar of the input."""
    description, given = tool.get("description"), tool.get("format")
    match given:
        case None | {"type": "text"}:
            return description
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)} | {
            "type": "grammar",
            "grammar": {"syntax": str(syntax), "definition": str(definition)},
        }:
            problem = "A custom tool's grammar is shown to the model, but is not enforced"
            validator.report_unhonored(problem, f"{path}.format")
            grammar = f"The input must match this {syntax} grammar:\n{definition}"
            return f"{description}\n\n{grammar}" if description else grammar
    raise build_type_error(given, f"{path}.format", _FORMAT_TYPES)


def read_custom_input(arguments: str) -> str:
    """Return a custom tool's input, given all the JSON arguments that the model wrote."""
    decoder = CustomInputDecoder()
    return decoder.push(arguments) + decoder.finish()


class CustomInputDecoder:
    """Extracts a custom tool's input from the pieces of a call's JSON arguments.

    Arguments that begin with `input` are decoded as they arrive. Any others wait for `finish`.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._undecoded = ""
        self._has_started = False
        self._has_stopped = False

    def push(self, piece: str) -> str:
        """Return the text that this piece of the arguments adds to the input."""
        self._pieces.append(piece)
        if self._has_stopped:
            return ""
        self._undecoded += piece
        if not self._has_started:
            start = _INPUT_START.match(self._undecoded)
            if start is None:
                self._has_stopped = len(self._undecoded) > _MAX_INPUT_START_CHARS
                return ""
            self._has_started, self._undecoded = True, self._undecoded[start.end() :]
        return self._decode()

    def finish(self) -> str:
        """Return the rest of the input, once the arguments have ended."""
        if self._has_started:
            return ""
        arguments = "".join(self._pieces)
        with suppress(MalformedOutput):
            match load_json(arguments):
                case {"input": str(text)}:
                    return text
                case dict(others):
                    # A model that was trained on the tool may use its own name for the parameter.
                    match list(others.values()):
                        case []:
                            return ""
                        case [str(text)]:
                            return text
        return arguments

    def _decode(self) -> str:
        characters = _STRING_CHARACTERS.match(self._undecoded)
        assert characters, "the pattern matches the empty string"
        end = characters.end()
        text: str = json.loads(f'"{characters[0]}"', strict=False)
        rest = self._undecoded[end:]  # the closing quote, or an incomplete or invalid escape
        self._has_stopped = rest.startswith('"') or len(rest) >= _UNICODE_ESCAPE_CHARS
        if "\ud800" <= text[-1:] <= "\udbff" and not self._has_stopped:
            text, end = text[:-1], end - _UNICODE_ESCAPE_CHARS  # wait for the pair's second half
        self._undecoded = self._undecoded[end:]
        return _SURROGATE.sub("\ufffd", text)
