"""The shape that a request asks for, and the rules that hold a whole answer to it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

GrammarBackend = Literal["llguidance", "xgrammar"]
GRAMMAR_BACKENDS: tuple[GrammarBackend, ...] = ("llguidance", "xgrammar")
"""In the order that `auto` tries them: the first enforces more keywords, and compiles sooner."""


class JsonConstraint(Struct, frozen=True, tag="Json"):
    schema: str
    at: tuple[str, ...] = ()
    """The keys that lead to the part of the schema that applies."""
    label: str = ""
    """For errors: whose schema this is, if the request has several."""


class RegexConstraint(Struct, frozen=True, tag="Regex"):
    pattern: str


class ChoiceConstraint(Struct, frozen=True, tag="Choice"):
    options: tuple[str, ...]


class EbnfConstraint(Struct, frozen=True, tag="Ebnf"):
    """A client's grammar, in GBNF or in Lark's syntax."""

    source: str

    @property
    def is_lark(self) -> bool:
        return not re.search(r"^\s*[\w-]+\s*::=", self.source, re.MULTILINE)


Constraint = JsonConstraint | RegexConstraint | ChoiceConstraint | EbnfConstraint


class ToolCallConstraint(Struct, frozen=True, kw_only=True):
    schemas: dict[str, str]
    """Of the arguments of each function that may be called."""
    lax: tuple[str, ...] = ()
    """The functions whose arguments need not fit. Their schemas only tell their parameters."""
    required: bool
    parallel: bool


class StructuredOutputs(Struct, frozen=True, kw_only=True):
    """What a request asks for. With neither `content` nor required calls, the model may talk."""

    content: Constraint | None = None
    calls: ToolCallConstraint | None = None
    backend: GrammarBackend | None = None
    param: str
    """The client's name for the field that asked."""


class LiteralRule(Struct, frozen=True, tag="Markup"):
    """Fixed text, in which the model's special tokens may stand."""

    text: str


class FreeTextRule(Struct, frozen=True, tag="Prose"):
    """Free text that has none of `excludes`. With `until`, it ends at the first such marker."""

    excludes: tuple[str, ...] = ()
    until: str = ""


class SequenceRule(Struct, frozen=True, tag="Chain"):
    rules: tuple[GrammarRule, ...]


class AlternativesRule(Struct, frozen=True, tag="Either"):
    rules: tuple[GrammarRule, ...]


class OptionalRule(Struct, frozen=True, tag="Maybe"):
    rule: GrammarRule


class RepeatRule(Struct, frozen=True, tag="Series"):
    """Once or more."""

    rule: GrammarRule
    separator: GrammarRule


GrammarRule = (
    Constraint
    | LiteralRule
    | FreeTextRule
    | SequenceRule
    | AlternativesRule
    | OptionalRule
    | RepeatRule
)


def iter_constraints(rule: GrammarRule) -> Iterator[Constraint]:
    match rule:
        case SequenceRule(rules) | AlternativesRule(rules):
            for inner in rules:
                yield from iter_constraints(inner)
        case OptionalRule(inner) | RepeatRule(inner):
            yield from iter_constraints(inner)
        case JsonConstraint() | RegexConstraint() | ChoiceConstraint() | EbnfConstraint():
            yield rule


class Grammar(Struct, frozen=True):
    """A rule in one library's own syntax. It is known to compile, and to enforce all of it."""

    backend: GrammarBackend
    source: str
    """Lark for llguidance, and a structural tag for xgrammar."""
