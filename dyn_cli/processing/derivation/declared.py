"""Converts the `response_template` with which a model's tokenizer config declares its format.

transformers applies a declaration's regular expressions to the text. Converting them to markup
instead gives a parser that streams arguments in linear time, and a grammar.
"""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dyn_cli.core.output_format import (
    NON_STRING_TYPES,
    ArgumentMarkup,
    CallMarkup,
    ContentMarkup,
    OutputFormat,
    ReasoningMarkup,
    ValueMarkup,
)
from dyn_cli.processing.parsers.formats import PYTHON_CALLS

_VALUE = "\0"
_PLACEHOLDERS = {"name": "$name", "key": "$key", "value": _VALUE}
_PATTERN_PIECE = re.compile(
    r"""
    \(\?P?<(?P<group>\w+)>(?:\\.|\[(?:\\.|[^\]])*\]|[^()])*\)
    | \(\?:(?P<first_choice>(?:\\.|[^()|])*)(?:\|(?:\\.|[^()])*)?\)\??
    | (?P<space>\\[sn][*+?]?)
    | (?P<number>\\d[+*]?)
    | \\(?P<escaped>\W)
    | (?P<plain>[^\\.^$*+?()\[\]|])
    | (?P<anchor>\^|\$)
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


class UnsupportedDeclaration(Exception):
    """A `response_template` says something that markup cannot express."""


class _ContentArguments(Struct):
    """The options of a field's content parser."""

    tag_pattern: str = ""
    unquoted_keys: bool = False
    string_delims: list[tuple[str, str]] = []
    line_sep: str = "\n"
    kv_sep: str = ":"


class _Field(Struct):
    """One part of a reply."""

    open: str | list[str] = ""
    open_pattern: str = ""
    close: str | list[str] = ""
    close_pattern: str = ""
    content: str = "text"
    content_args: _ContentArguments = msgspec.field(default_factory=_ContentArguments)
    repeats: bool = False
    transform: dict[str, Any] = {}
    transform_each: bool = False

    @property
    def opener(self) -> str:
        return _convert_anchor(self.open, self.open_pattern)

    @property
    def closer(self) -> str:
        return _convert_anchor(self.close, self.close_pattern)


class _Declaration(Struct):
    """A `response_template`."""

    fields: dict[str, _Field]
    version: Literal[1] = 1


def convert_declaration(declaration: object) -> OutputFormat:
    """Return the format that a `response_template` declares, or raise `UnsupportedDeclaration`."""
    try:
        fields = msgspec.convert(declaration, _Declaration).fields
    except msgspec.ValidationError as error:
        raise UnsupportedDeclaration(str(error)) from error
    thinking = next(
        filter(None, map(fields.get, ("reasoning_content", "reasoning", "thinking"))), None
    )
    reasoning = None
    if thinking and thinking.opener.strip() and thinking.closer.strip():
        reasoning = ReasoningMarkup(thinking.opener.strip(), thinking.closer.strip())
    text, content = fields.get("content"), None
    if text and text.opener.strip():  # Without an opener, the closer is only the stop token.
        content = ContentMarkup((text.opener.lstrip(),), text.closer.strip())
    calls = fields.get("tool_calls")
    return OutputFormat(reasoning, content, _convert_calls(calls) if calls else None)


def _convert_calls(field: _Field) -> CallMarkup:
    opener, closer = field.opener.lstrip(), field.closer.rstrip()
    if field.content == "python-call-list":
        start = opener + PYTHON_CALLS.start
        return replace(PYTHON_CALLS, start=start, start_after_text=start, end=f"]{closer}")
    if "$name" in opener:
        markup = CallMarkup(before_arguments=opener, after_arguments=closer)
        if field.content != "json" or field.content_args.string_delims:
            markup = replace(markup, arguments=_convert_arguments(field))
        return replace(markup, start_after_text="", separator="" if field.repeats else None)
    if field.content != "json":
        raise UnsupportedDeclaration("its tool_calls field has no group called name")
    name_key, arguments_key = (_find_key(field.transform, key) for key in ("name", "arguments"))
    call_start = f'{{"{name_key}": "$name", "{arguments_key}": '
    if field.transform_each:
        return CallMarkup(
            start=f"{opener}[",
            start_after_text=f"{opener}[",
            before_arguments=call_start,
            after_arguments="}",
            separator=", ",
            end=f"]{closer}",
        )
    return CallMarkup(
        start_after_text="",
        before_arguments=opener + call_start,
        after_arguments=f"}}{closer}",
        separator="\n" if field.repeats else None,
    )


def _find_key(transform: dict[str, Any], key: str) -> str:
    """Return the key of the model's JSON from which `transform` takes a function's `key`."""
    function = transform.get("function", transform)
    source = function.get(key) if isinstance(function, dict) else None
    found = re.fullmatch(r"\{(?:content\.)?(\w+)\}", str(source))
    return found[1] if found else key


def _convert_arguments(field: _Field) -> ArgumentMarkup:
    options = field.content_args
    match field.content, options.string_delims:
        case "json", [(quote, other)] if quote == other and options.unquoted_keys:
            values = (
                ValueMarkup(f":{quote}", quote, ("string",)),
                ValueMarkup(":", "", NON_STRING_TYPES),
            )
            return ArgumentMarkup(
                start="{",
                before_key="",
                values=values,
                separator=",",
                end="}",
                empty="{}",
                quote=quote,
            )
        case "kv-lines", _:
            value = ValueMarkup(f"{options.kv_sep} ", "")
            return ArgumentMarkup(before_key="", values=(value,), separator=options.line_sep)
        case "xml-inline", _:
            pattern = _convert_pattern(options.tag_pattern)
            found = re.fullmatch(rf"(.*?)\$key(.*){_VALUE}(.*)", pattern, re.DOTALL)
            if found:
                return ArgumentMarkup(
                    before_key=found[1], values=(ValueMarkup(found[2], found[3]),)
                )
    raise UnsupportedDeclaration(f"dyn cannot convert its {field.content} arguments")


def _convert_anchor(literals: str | list[str], pattern: str) -> str:
    if pattern:
        return _convert_pattern(pattern)
    return literals if isinstance(literals, str) else "".join(literals[:1])


def _convert_pattern(pattern: str) -> str:
    """Return the markup that a regular expression matches, with placeholders for its groups."""

    def convert(piece: re.Match[str]) -> str:
        match piece.lastgroup:
            case "group":
                return _PLACEHOLDERS.get(piece["group"], "$id")
            case "first_choice":
                return _convert_pattern(piece["first_choice"])
            case "escaped" | "plain" as kind:
                return piece[kind]
            case "space" | "number" | "anchor" as kind:
                return {"space": "\n", "number": "$index", "anchor": ""}[kind]
        raise UnsupportedDeclaration(f"dyn cannot convert {piece[0]!r} in the pattern {pattern!r}")

    return _PATTERN_PIECE.sub(convert, pattern)
