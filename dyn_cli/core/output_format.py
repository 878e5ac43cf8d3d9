"""Describes the markup in which a model writes its reasoning, its content and its tool calls.

One description gives the streaming parser, the grammar for forced and strict calls, and the example
call that users see. Markup is the text as the model writes it, with these placeholders:

    $name   the function's name            $id      a call's id, which dyn replaces with its own
    $key    the current argument's key     $index   a call's number
"""

from typing import Literal

from msgspec import Struct

DERIVED_PARSER = "derived"
"""The parser name of a format that comes from the model's own files, and has no other name."""

JsonType = Literal["string", "number", "boolean", "array", "object", "null"]
NON_STRING_TYPES: tuple[JsonType, ...] = ("number", "boolean", "array", "object", "null")
ALL_TYPES: tuple[JsonType, ...] = ("string", *NON_STRING_TYPES)


class ValueMarkup(Struct, frozen=True, omit_defaults=True):
    """The markup between an argument's key and its value, and the markup after the value.

    Whitespace next to the value is padding, which the parser removes once from each side.
    """

    before: str
    after: str
    types: tuple[JsonType, ...] = ALL_TYPES
    """The types of the values that are written this way."""
    escaping: Literal["none", "backslash", "xml"] = "none"
    """How a string's special characters are written."""


class ArgumentMarkup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The markup of arguments that are written one by one, in tags or as in Python:

    start (before_key KEY value.before VALUE value.after separator)+ end
    """

    start: str = ""
    before_key: str
    values: tuple[ValueMarkup, ...]
    separator: str = ""
    end: str = ""
    empty: str = ""
    """What a call without arguments has in place of all the above."""
    quote: str = ""
    """The model's own quotation mark for strings inside arrays and objects, if it has one."""
    array_item: str = ""
    """If arrays and objects are nested tags, the key under which each item of an array stands."""
    sorts_keys: bool = False


class CallMarkup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The markup of a reply's tool calls:

    start (before_arguments ARGUMENTS after_arguments separator)+ end
    """

    start: str = ""
    start_after_text: str | None = None
    """What replaces `start` if content comes first, or None if calls never follow content."""
    before_arguments: str
    """The markup that opens one call. It contains `$name`."""
    arguments: ArgumentMarkup | None = None
    """The markup of the arguments, or None if they are one JSON object."""
    after_arguments: str = ""
    separator: str | None = ""
    """The markup between two calls, or None if a reply has at most one call."""
    end: str = ""


class ReasoningMarkup(Struct, frozen=True, omit_defaults=True):
    """The markers around a block of reasoning at the start of a reply."""

    open: str
    close: str
    padding: str = "\n"
    """The whitespace characters next to the markers that belong to neither reasoning nor content.
    """


class ContentMarkup(Struct, frozen=True, omit_defaults=True):
    """The markup around a reply's content, which most models do not have."""

    starts: tuple[str, ...] = ()
    """The ways in which content begins. The first is for a reply without calls."""
    end: str = ""


class OutputFormat(Struct, frozen=True, omit_defaults=True):
    """All the markup of a model's replies. A part is None if it is absent or unknown."""

    reasoning: ReasoningMarkup | None = None
    content: ContentMarkup | None = None
    calls: CallMarkup | None = None
