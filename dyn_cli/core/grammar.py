"""The shape that a request asks for, and the rules that hold a whole answer to it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

GrammarBackend = Literal["llguidance", "xgrammar"]
GRAMMAR_BACKENDS: tuple[GrammarBackend, ...] = ("llguidance", "xgrammar")
"""In the order that `auto` tries them: the first enforces more keywords, and compiles sooner."""


class Json(Struct, frozen=True, tag=True):
    schema: str
    at: tuple[str, ...] = ()
    """The keys that lead to the part of the schema that applies."""
    label: str = ""
    """For errors: whose schema this is, if the request has several."""


class Regex(Struct, frozen=True, tag=True):
    pattern: str


class Choice(Struct, frozen=True, tag=True):
    options: tuple[str, ...]


class Ebnf(Struct, frozen=True, tag=True):
    """A client's grammar, in GBNF or in Lark's syntax."""

    source: str

    @property
    def is_lark(self) -> bool:
        return not re.search(r"^\s*[\w-]+\s*::=", self.source, re.MULTILINE)


Shape = Json | Regex | Choice | Ebnf


class Calls(Struct, frozen=True, kw_only=True):
    schemas: dict[str, str]
    """Of the arguments of each function that may be called."""
    lax: tuple[str, ...] = ()
    """The functions whose arguments need not fit. Their schemas only tell their parameters."""
    required: bool
    parallel: bool


class StructuredOutputs(Struct, frozen=True, kw_only=True):
    """What a request asks for. With neither `content` nor required calls, the model may talk."""

    content: Shape | None = None
    calls: Calls | None = None
    backend: GrammarBackend | None = None
    param: str
    """The client's name for the field that asked."""


class Markup(Struct, frozen=True, tag=True):
    """Fixed text, in which the model's special tokens may stand."""

    text: str


class Prose(Struct, frozen=True, tag=True):
    """Free text that has none of `excludes`. With `until`, it ends at the first such marker."""

    excludes: tuple[str, ...] = ()
    until: str = ""


class Chain(Struct, frozen=True, tag=True):
    rules: tuple[Rule, ...]


class Either(Struct, frozen=True, tag=True):
    rules: tuple[Rule, ...]


class Maybe(Struct, frozen=True, tag=True):
    rule: Rule


class Series(Struct, frozen=True, tag=True):
    """Once or more."""

    rule: Rule
    separator: Rule


Rule = Shape | Markup | Prose | Chain | Either | Maybe | Series


def shapes_in(rule: Rule) -> Iterator[Shape]:
    match rule:
        case Chain(rules) | Either(rules):
            for inner in rules:
                yield from shapes_in(inner)
        case Maybe(inner) | Series(inner):
            yield from shapes_in(inner)
        case Json() | Regex() | Choice() | Ebnf():
            yield rule


class Grammar(Struct, frozen=True):
    """A rule in one library's own syntax. It is known to compile, and to enforce all of it."""

    backend: GrammarBackend
    source: str
    """Lark for llguidance, and a structural tag for xgrammar."""
