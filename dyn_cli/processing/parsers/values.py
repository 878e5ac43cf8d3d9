"""Converts the values of tool-call arguments to and from JSON that any client can parse."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from dyn_cli.processing.parsers.reader import MalformedOutput

_JSON_KEYWORDS = {"true": True, "false": False, "null": None}


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escape_json_string(text: str) -> str:
    """Return `text` as it appears between the quotes of a JSON string."""
    return dump_json(text)[1:-1]


def load_json(text: str) -> Any:
    """Parse strict JSON, or raise `MalformedOutput`."""
    try:
        value = json.loads(text)
        # Python accepts NaN, 1e999 and lone surrogates, but other languages' parsers do not.
        dump_json(value).encode()
    except (ValueError, RecursionError) as error:
        raise MalformedOutput from error
    return value


def load_python(source: str) -> Any:
    """Parse a Python literal into a JSON value, or raise `MalformedOutput`. Nothing is executed.

    JSON's `true`, `false` and `null` are accepted too, because models mix the two syntaxes.
    """
    with suppress(MalformedOutput):  # Only JSON has surrogate pairs, and the escape \/.
        return load_json(source)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as \d.
            syntax = ast.parse(source.strip(), mode="eval")
        return load_json(dump_json(ast.literal_eval(_JsonKeywordReplacer().visit(syntax))))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise MalformedOutput from error


class _JsonKeywordReplacer(ast.NodeTransformer):
    """Replaces the names `true`, `false` and `null` with their values."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_KEYWORDS[node.id]) if node.id in _JSON_KEYWORDS else node
