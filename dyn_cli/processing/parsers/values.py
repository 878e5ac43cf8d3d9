"""Arguments' values, to and from JSON that any client can parse."""

import ast
import json
import warnings
from typing import Any

from dyn_cli.processing.parsers.reader import MalformedOutput

_JSON_WORDS = {"true": True, "false": False, "null": None}


def quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def load_json(text: str) -> Any:
    try:
        value = json.loads(text)
        quote(value).encode()  # NaN, 1e999, lone surrogates
    except (ValueError, RecursionError) as error:
        raise MalformedOutput from error
    return value


def load_python(source: str) -> Any:
    """A literal, in which JSON's `true`, `false` and `null` may stand too."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as \d
            tree = ast.parse(source.strip(), mode="eval")
        return load_json(quote(ast.literal_eval(_JsonWords().visit(tree))))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise MalformedOutput from error


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
