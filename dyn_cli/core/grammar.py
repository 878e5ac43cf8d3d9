"""Structured output: the constraints that a request asks for, and the grammar rules built from
them.

A constraint describes the content or one tool call's arguments. A grammar rule describes the
model's whole output, with its reasoning and the markup around its tool calls.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

GrammarBackend = Literal["llguidance", "xgrammar"]
GRAMMAR_BACKENDS: tuple[GrammarBackend, ...] = ("llguidance", "xgrammar")
"""The order in which `auto` tries them. llguidance enforces more keywords, and compiles faster."""


class JsonConstraint(Struct, frozen=True, tag="Json"):
    """The output must be JSON that matches a schema."""

    schema: str
    at: tuple[str, ...] = ()
    """The keys that lead from the root of the schema to the part that applies."""
    label: str = ""
    """The name by which error messages refer to this schema, if the request has several."""


class RegexConstraint(Struct, frozen=True, tag="Regex"):
    """The output must match a regular expression."""

    pattern: str


class ChoiceConstraint(Struct, frozen=True, tag="Choice"):
    """The output must be one of several strings."""

    options: tuple[str, ...]


class EbnfConstraint(Struct, frozen=True, tag="Ebnf"):
    """The output must match a client's grammar, written in GBNF or in Lark's syntax."""

    source: str

    @property
    def is_lark(self) -> bool:
        return not re.search(r"^\s*[\w-]+\s*::=", self.source, re.MULTILINE)


Constraint = JsonConstraint | RegexConstraint | ChoiceConstraint | EbnfConstraint


class ToolCallConstraint(Struct, frozen=True, kw_only=True):
    """The tool calls that the output may or must contain."""

    schemas: dict[str, str]
    """The JSON schema of the arguments of each function that may be called."""
    lax: tuple[str, ...] = ()
    """The functions that are not strict. Their schemas only name their parameters."""
    required: bool
    parallel: bool


class StructuredOutputs(Struct, frozen=True, kw_only=True):
    """The constraints of one request. Without `content` or required calls, free text is allowed."""

    content: Constraint | None = None
    calls: ToolCallConstraint | None = None
    backend: GrammarBackend | None = None
    param: str
    """The name of the request field that asked for the constraints, for error messages."""
    is_optional: bool = False
    """Whether only strict tools ask for a grammar. If it fails, the request is served without."""


class LiteralRule(Struct, frozen=True, tag="Markup"):
    """A rule for fixed text, which may contain the model's special tokens."""

    text: str


class FreeTextRule(Struct, frozen=True, tag="Prose"):
    """A rule for any text without one of `excludes`. It ends at the first `until`, if given."""

    excludes: tuple[str, ...] = ()
    until: str = ""


class SequenceRule(Struct, frozen=True, tag="Chain"):
    """A rule that matches each of `rules` in order."""

    rules: tuple[GrammarRule, ...]


class AlternativesRule(Struct, frozen=True, tag="Either"):
    """A rule that matches any one of `rules`."""

    rules: tuple[GrammarRule, ...]


class OptionalRule(Struct, frozen=True, tag="Maybe"):
    """A rule that matches `rule` or nothing."""

    rule: GrammarRule


class RepeatRule(Struct, frozen=True, tag="Series"):
    """A rule that matches `rule` one or more times, with `separator` in between."""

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
    """Yield every constraint inside a rule."""
    match rule:
        case SequenceRule(rules) | AlternativesRule(rules):
            for inner in rules:
                yield from iter_constraints(inner)
        case OptionalRule(inner) | RepeatRule(inner):
            yield from iter_constraints(inner)
        case JsonConstraint() | RegexConstraint() | ChoiceConstraint() | EbnfConstraint():
            yield rule


class Grammar(Struct, frozen=True):
    """A grammar in one library's own syntax, which that library is known to enforce in full."""

    backend: GrammarBackend
    """The library for which `source` is written."""
    source: str
    """A Lark grammar for llguidance, or a structural tag for xgrammar."""
