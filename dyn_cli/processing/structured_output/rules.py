"""From a plan to its grammar."""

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
from dyn_cli.processing.structured_output.layout import CallPlan, OutputLayout, Thinking

_SPACE = OptionalRule(RegexConstraint(r"[ \n]{1,2}"))
_ANY_OBJECT = '{"type": "object"}'


def build_grammar_rule(plan: OutputLayout) -> GrammarRule:
    return _chain(_thinking(plan.thinking) if plan.thinking else None, _answer(plan))


def _thinking(thinking: Thinking) -> GrammarRule:
    rest = _chain(FreeTextRule(until=thinking.close), _exact(thinking.resume) or _SPACE)
    return rest if thinking.is_open else OptionalRule(_chain(LiteralRule(thinking.open), rest))


def _answer(plan: OutputLayout) -> GrammarRule:
    content = _chain(_exact(plan.lead), plan.content or FreeTextRule(plan.ends))
    if plan.calls is None:
        return content
    markup, run = plan.calls.markup, _run(plan.calls)
    opening = OptionalRule(LiteralRule(markup.opening)) if markup.bare else _exact(markup.opening)
    if plan.calls.asked.required:
        return _chain(opening, run)
    if plan.content is None and markup.follows_prose:
        prose = FreeTextRule((*plan.ends, markup.opening))
        return AlternativesRule((prose, _chain(FreeTextRule(plan.ends, until=markup.opening), run)))
    if plan.content is None and markup.bare:
        starts = re.escape(markup.opening[0] + (markup.lead or markup.head)[0])
        content = _chain(
            RegexConstraint(rf"[^{starts}\s]"), FreeTextRule((*plan.ends, markup.opening))
        )
    return AlternativesRule((content, _chain(opening, run)))


def _run(calls: CallPlan) -> GrammarRule:
    markup = calls.markup
    functions = (
        _chain(LiteralRule(name), *_loose(markup.neck), *_arguments(calls, name))
        for name in calls.asked.schemas
    )
    call = _chain(*_loose(markup.head), AlternativesRule(tuple(functions)), *_loose(markup.tail))
    if calls.separator is not None:
        call = RepeatRule(call, _chain(*_loose(calls.separator)))
    return _chain(*_loose(markup.lead), call, *_loose(markup.closing))


def _arguments(calls: CallPlan, name: str) -> list[GrammarRule]:
    schema, tags = calls.asked.schemas[name], calls.markup.tags
    label = f"the tool {name}"
    if tags is None:
        return [
            JsonConstraint(_ANY_OBJECT)
            if name in calls.asked.lax
            else JsonConstraint(schema, label=label)
        ]
    rules: list[GrammarRule] = []
    for key, parameter in calls.parameters[name].items():
        value: GrammarRule = FreeTextRule(until=tags.after_value)
        if parameter.form == "json":
            typed = JsonConstraint(schema, ("properties", key), label)
            value = _chain(_SPACE, typed, _SPACE, LiteralRule(tags.after_value))
        elif parameter.options:
            frame = OptionalRule(LiteralRule(tags.frame)) if tags.frame else None
            value = _chain(
                frame, ChoiceConstraint(parameter.options), frame, LiteralRule(tags.after_value)
            )
        argument = _chain(
            *_loose(tags.before_key), LiteralRule(key), *_loose(tags.after_key), value
        )
        rules.append(argument if parameter.required else OptionalRule(argument))
    return rules


def _exact(text: str) -> LiteralRule | None:
    return LiteralRule(text) if text else None


def _loose(text: str) -> list[GrammarRule]:
    return [_SPACE if p.isspace() else LiteralRule(p) for p in re.split(r"(\s+)", text) if p]


def _chain(*rules: GrammarRule | None) -> GrammarRule:
    given = tuple(filter(None, rules))
    return given[0] if len(given) == 1 else SequenceRule(given)
