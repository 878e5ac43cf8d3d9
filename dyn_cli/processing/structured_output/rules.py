"""From a plan to its grammar."""

import re

from dyn_cli.core.grammar import (
    Chain,
    Choice,
    Either,
    Json,
    Markup,
    Maybe,
    Prose,
    Regex,
    Rule,
    Series,
)
from dyn_cli.processing.structured_output.layout import CallPlan, Plan, Thinking

_SPACE = Maybe(Regex(r"[ \n]{1,2}"))
_ANY_OBJECT = '{"type": "object"}'


def rule_of(plan: Plan) -> Rule:
    return _chain(_thinking(plan.thinking) if plan.thinking else None, _answer(plan))


def _thinking(thinking: Thinking) -> Rule:
    rest = _chain(Prose(until=thinking.close), _exact(thinking.resume) or _SPACE)
    return rest if thinking.is_open else Maybe(_chain(Markup(thinking.open), rest))


def _answer(plan: Plan) -> Rule:
    content = _chain(_exact(plan.lead), plan.content or Prose(plan.ends))
    if plan.calls is None:
        return content
    markup, run = plan.calls.markup, _run(plan.calls)
    opening = Maybe(Markup(markup.opening)) if markup.bare else _exact(markup.opening)
    if plan.calls.asked.required:
        return _chain(opening, run)
    if plan.content is None and markup.follows_prose:
        prose = Prose((*plan.ends, markup.opening))
        return Either((prose, _chain(Prose(plan.ends, until=markup.opening), run)))
    if plan.content is None and markup.bare:
        starts = re.escape(markup.opening[0] + (markup.lead or markup.head)[0])
        content = _chain(Regex(rf"[^{starts}\s]"), Prose((*plan.ends, markup.opening)))
    return Either((content, _chain(opening, run)))


def _run(calls: CallPlan) -> Rule:
    markup = calls.markup
    functions = (
        _chain(Markup(name), *_loose(markup.neck), *_arguments(calls, name))
        for name in calls.asked.schemas
    )
    call = _chain(*_loose(markup.head), Either(tuple(functions)), *_loose(markup.tail))
    if calls.separator is not None:
        call = Series(call, _chain(*_loose(calls.separator)))
    return _chain(*_loose(markup.lead), call, *_loose(markup.closing))


def _arguments(calls: CallPlan, name: str) -> list[Rule]:
    schema, tags = calls.asked.schemas[name], calls.markup.tags
    label = f"the tool {name}"
    if tags is None:
        return [Json(_ANY_OBJECT) if name in calls.asked.lax else Json(schema, label=label)]
    rules: list[Rule] = []
    for key, parameter in calls.parameters[name].items():
        value: Rule = Prose(until=tags.after_value)
        if parameter.form == "json":
            typed = Json(schema, ("properties", key), label)
            value = _chain(_SPACE, typed, _SPACE, Markup(tags.after_value))
        elif parameter.options:
            frame = Maybe(Markup(tags.frame)) if tags.frame else None
            value = _chain(frame, Choice(parameter.options), frame, Markup(tags.after_value))
        argument = _chain(*_loose(tags.before_key), Markup(key), *_loose(tags.after_key), value)
        rules.append(argument if parameter.required else Maybe(argument))
    return rules


def _exact(text: str) -> Markup | None:
    return Markup(text) if text else None


def _loose(text: str) -> list[Rule]:
    return [_SPACE if p.isspace() else Markup(p) for p in re.split(r"(\s+)", text) if p]


def _chain(*rules: Rule | None) -> Rule:
    given = tuple(filter(None, rules))
    return given[0] if len(given) == 1 else Chain(given)
