"""Builds the grammar rule that enforces an `OutputLayout`."""

import re

from dyn_cli.core.grammar import (
    AlternativesRule,
    ChoiceConstraint,
    FreeTextRule,
    GrammarRule,
    JsonConstraint,
    LiteralRule,
    OptionalRule,
    RegexConstraint,
    RepeatRule,
    SequenceRule,
)
from dyn_cli.processing.structured_output.layout import (
    OutputLayout,
    ReasoningLayout,
    ToolCallLayout,
)

_WHITESPACE = OptionalRule(RegexConstraint(r"[ \n]{1,2}"))
_ANY_OBJECT = '{"type": "object"}'


def build_grammar_rule(layout: OutputLayout) -> GrammarRule:
    """Return a rule for the whole output, including its reasoning, for any grammar library."""
    reasoning = _build_reasoning_rule(layout.reasoning) if layout.reasoning else None
    return _concatenate(reasoning, _build_body_rule(layout))


def _build_reasoning_rule(reasoning: ReasoningLayout) -> GrammarRule:
    rest = _concatenate(
        FreeTextRule(until=reasoning.close), _match_exactly(reasoning.after_close) or _WHITESPACE
    )
    if reasoning.is_open:
        return rest
    return OptionalRule(_concatenate(LiteralRule(reasoning.open), rest))


def _build_body_rule(layout: OutputLayout) -> GrammarRule:
    """Return the rule for what follows the reasoning: content, tool calls, or either."""
    reserved = layout.reserved_markers
    content = _concatenate(
        _match_exactly(layout.content_prefix), layout.content or FreeTextRule(reserved)
    )
    if layout.calls is None:
        return content
    markup, calls = layout.calls.markup, _build_calls_rule(layout.calls)
    marker: GrammarRule | None = _match_exactly(markup.marker)
    if markup.is_marker_optional:
        marker = OptionalRule(LiteralRule(markup.marker))
    if layout.calls.constraint.required:
        return _concatenate(marker, calls)
    free_text = FreeTextRule((*reserved, markup.marker))
    if layout.content is None and markup.may_follow_text:
        text_then_calls = _concatenate(FreeTextRule(reserved, until=markup.marker), calls)
        return AlternativesRule((free_text, text_then_calls))
    if layout.content is None and markup.is_marker_optional:
        # The first character decides between text and calls, so text must not begin like a call.
        call_starts = re.escape(markup.marker[0] + (markup.prefix or markup.before_name)[0])
        content = _concatenate(RegexConstraint(rf"[^{call_starts}\s]"), free_text)
    return AlternativesRule((content, _concatenate(marker, calls)))


def _build_calls_rule(calls: ToolCallLayout) -> GrammarRule:
    """Return the rule for the calls that follow the marker."""
    markup = calls.markup
    functions = tuple(
        _concatenate(
            LiteralRule(name),
            *_match_loosely(markup.after_name),
            *_build_argument_rules(calls, name),
        )
        for name in calls.constraint.schemas
    )
    call = _concatenate(
        *_match_loosely(markup.before_name),
        AlternativesRule(functions),
        *_match_loosely(markup.after_arguments),
    )
    if calls.separator is not None:
        call = RepeatRule(call, _concatenate(*_match_loosely(calls.separator)))
    return _concatenate(*_match_loosely(markup.prefix), call, *_match_loosely(markup.suffix))


def _build_argument_rules(calls: ToolCallLayout, name: str) -> list[GrammarRule]:
    schema, tags = calls.constraint.schemas[name], calls.markup.tags
    label = f"the tool {name}"
    if tags is None:
        if name in calls.constraint.lax:
            return [JsonConstraint(_ANY_OBJECT)]
        return [JsonConstraint(schema, label=label)]
    rules: list[GrammarRule] = []
    end_tag = LiteralRule(tags.after_value)
    for key, parameter in calls.parameters[name].items():
        value: GrammarRule = FreeTextRule(until=tags.after_value)
        if parameter.form == "json":
            json_value = JsonConstraint(schema, ("properties", key), label)
            value = _concatenate(_WHITESPACE, json_value, _WHITESPACE, end_tag)
        elif parameter.options:
            padding = (
                OptionalRule(LiteralRule(tags.string_padding)) if tags.string_padding else None
            )
            value = _concatenate(padding, ChoiceConstraint(parameter.options), padding, end_tag)
        argument = _concatenate(
            *_match_loosely(tags.before_key),
            LiteralRule(key),
            *_match_loosely(tags.after_key),
            value,
        )
        rules.append(argument if parameter.required else OptionalRule(argument))
    return rules


def _match_exactly(text: str) -> LiteralRule | None:
    return LiteralRule(text) if text else None


def _match_loosely(text: str) -> list[GrammarRule]:
    """Return rules that match `text`, in which each run of whitespace is optional."""
    pieces = filter(None, re.split(r"(\s+)", text))
    return [_WHITESPACE if piece.isspace() else LiteralRule(piece) for piece in pieces]


def _concatenate(*rules: GrammarRule | None) -> GrammarRule:
    present = tuple(filter(None, rules))
    return present[0] if len(present) == 1 else SequenceRule(present)
