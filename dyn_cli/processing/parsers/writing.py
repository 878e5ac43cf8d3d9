"""Writes tool calls in a format's markup, as a model would, for examples and checks."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from dyn_cli.core.output_format import ArgumentMarkup, CallMarkup, JsonType, ValueMarkup
from dyn_cli.processing.parsers.schema_types import JSON_TYPES
from dyn_cli.processing.parsers.values import dump_json, escape_json_string

Call = tuple[str, Mapping[str, Any]]
"""A function's name and its arguments."""

EXAMPLE_CALL: Call = ("get_weather", {"city": "Oslo", "days": 2})


def write_example(markup: CallMarkup) -> str:
    """Return the call `get_weather(city="Oslo", days=2)` in this markup."""
    return write_calls(markup, [EXAMPLE_CALL])


def write_calls(markup: CallMarkup, calls: Sequence[Call]) -> str:
    def write(index: int, name: str, arguments: Mapping[str, Any]) -> str:
        before, after = (
            text.replace("$index", str(index)).replace("$id", f"call{index:05}")
            for text in (markup.before_arguments, markup.after_arguments)
        )
        body = write_arguments(markup.arguments, arguments)
        return before.replace("$name", name) + body + after.replace("$name", name)

    written = (write(index, *call) for index, call in enumerate(calls))
    return (markup.start + (markup.separator or "").join(written) + markup.end).strip()


def find_value_markup(markup: ArgumentMarkup, json_type: JsonType) -> ValueMarkup:
    """Return the markup for values of one type. If the type has none, another's stands in."""
    return next((value for value in markup.values if json_type in value.types), markup.values[-1])


def write_arguments(markup: ArgumentMarkup | None, arguments: Mapping[str, Any]) -> str:
    if markup is None:
        return dump_json(arguments)
    if not arguments:
        return markup.empty
    written = (_write_argument(markup, key, value) for key, value in arguments.items())
    return markup.start + markup.separator.join(written) + markup.end


def _write_argument(markup: ArgumentMarkup, key: str, value: Any) -> str:
    around = find_value_markup(markup, JSON_TYPES[type(value)])
    if not isinstance(value, str):
        text = dump_json(value)
    elif around.escaping == "backslash":
        text = escape_json_string(value).replace("'", "\\'")
    else:
        text = escape(value, quote=False) if around.escaping == "xml" else value
    return markup.before_key + key + around.before + text + around.after.replace("$key", key)
