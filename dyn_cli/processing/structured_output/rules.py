"""Builds the grammar rule that enforces an `OutputLayout`."""

import re
from collections.abc import Sequence
from itertools import starmap

from dyn_cli.core.errors import InvalidRequest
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
from dyn_cli.core.output_format import ArgumentMarkup
from dyn_cli.processing.parsers.markup import find_marker, get_leading_space, is_tag, split_atoms
from dyn_cli.processing.structured_output.layout import (
    OutputLayout,
    ReasoningLayout,
    ToolCallLayout,
)
from dyn_cli.processing.structured_output.parameters import ValueForm, list_value_forms

_WHITESPACE = OptionalRule(RegexConstraint(r"[ \n]{1,2}"))
_PLACEHOLDER_RULES = {
    "$id": RegexConstraint("[A-Za-z0-9_-]{1,40}"),
    "$index": RegexConstraint("[0-9]{1,3}"),
}
_NOTHING = LiteralRule("")
_ANY_OBJECT = '{"type": "object"}'


def build_grammar_rule(layout: OutputLayout) -> GrammarRule:
    """Return a rule for the whole output, including its reasoning, for any grammar library."""
    reasoning = _build_reasoning_rule(layout.reasoning) if layout.reasoning else None
    return _concatenate(reasoning, _build_answer_rule(layout))


def _build_reasoning_rule(reasoning: ReasoningLayout) -> GrammarRule:
    rest = _concatenate(
        FreeTextRule(until=reasoning.close), _match_exactly(reasoning.after_close) or _WHITESPACE
    )
    if reasoning.is_open:
        return rest
    # A model writes a space before a word, which the format does not record.
    space = _WHITESPACE if reasoning.open[0].isalpha() else None
    return OptionalRule(_concatenate(space, LiteralRule(reasoning.open), rest))


def _build_answer_rule(layout: OutputLayout) -> GrammarRule:
    """Return the rule for what follows the reasoning: content, tool calls, or either."""
    calls, start = layout.calls, _build_content_start_rule(layout)
    if calls is None:
        return _concatenate(start, _build_content_rule(layout, layout.reserved_markers))
    if layout.content is None and not calls.constraint.required:
        return _build_text_and_calls_rule(layout, calls)
    calls_rule = _concatenate(_choose(_list_opening_rules(calls)), _build_calls_rule(calls))
    if calls.constraint.required:
        return calls_rule
    return _choose([_concatenate(start, _build_content_rule(layout, ())), calls_rule])


def _build_text_and_calls_rule(layout: OutputLayout, calls: ToolCallLayout) -> GrammarRule:
    """Return the rule for free text, for tool calls, or for text and then calls."""
    marked = [opener for opener in calls.openers if opener.marker]
    reserved = (*layout.reserved_markers, *dict.fromkeys(opener.marker for opener in marked))
    has_marker = bool(calls.openers[0].marker)
    if has_marker or layout.content_prefix:
        start = _build_content_start_rule(layout)
    else:  # The text has to show by its beginning that it is not a call.
        start = _match_content_starts(layout) or _build_first_character_rule(calls)
    openings = _list_opening_rules(calls)
    if calls.markup.start_after_text is not None:
        after_text = [
            _concatenate(start, FreeTextRule(reserved, opener.marker), *_match_loosely(opener.rest))
            for opener in marked
        ]
        may_be_empty = has_marker and not layout.content_prefix
        openings = after_text if may_be_empty else openings + after_text
    text_rule = _concatenate(start, _build_content_rule(layout, reserved))
    return _choose([text_rule, _concatenate(_choose(openings), _build_calls_rule(calls))])


def _list_opening_rules(calls: ToolCallLayout) -> list[GrammarRule]:
    return [_concatenate(*_match_loosely(opener.text)) for opener in calls.openers]


def _build_content_start_rule(layout: OutputLayout) -> GrammarRule | None:
    starts = _match_content_starts(layout)
    if starts:
        return OptionalRule(_concatenate(starts, _WHITESPACE))
    return _match_exactly(layout.content_prefix)


def _match_content_starts(layout: OutputLayout) -> GrammarRule | None:
    starts = layout.content_markup.starts
    rules = [_concatenate(*_match_loosely(start.rstrip())) for start in starts]
    return _choose(rules) if rules else None


def _build_content_rule(layout: OutputLayout, reserved: tuple[str, ...]) -> GrammarRule:
    """Return the rule for content that ends the output, and for its closing markup."""
    end = layout.content_markup.end
    if layout.content:
        return _concatenate(layout.content, _match_any_start(end.lstrip()))
    if not end:
        return FreeTextRule(reserved)
    marker = find_marker(end)
    closed = _concatenate(
        FreeTextRule(reserved, marker), _match_any_start(end.removeprefix(marker))
    )
    return _choose([FreeTextRule(reserved), closed])


def _build_first_character_rule(calls: ToolCallLayout) -> GrammarRule:
    """Return a rule that keeps content from beginning like a call that has no marker."""
    call_starts = "".join(opener.text[:1] for opener in calls.openers)
    if not calls.openers[0].text[:1].strip("$"):  # The call begins with the function's name.
        raise InvalidRequest("Nothing in this model's format tells a tool call from text.", "tools")
    return RegexConstraint(rf"[^{re.escape(call_starts)}\s]")


def _build_calls_rule(calls: ToolCallLayout) -> GrammarRule:
    """Return the rule for the calls, from the first function's name on."""
    markup = calls.markup
    before_name, _, after_name = markup.before_arguments.partition("$name")
    call = _choose(
        [
            _concatenate(
                LiteralRule(name),
                *_match_loosely(after_name.replace("$name", name)),
                _build_arguments_rule(calls, name),
                *_match_loosely(markup.after_arguments.replace("$name", name)),
            )
            for name in calls.constraint.schemas
        ]
    )
    if calls.separator is not None:
        call = RepeatRule(call, _concatenate(*_match_loosely(calls.separator + before_name)))
    return _concatenate(call, _match_any_start(markup.end))


def _build_arguments_rule(calls: ToolCallLayout, name: str) -> GrammarRule:
    schema, markup = calls.constraint.schemas[name], calls.markup.arguments
    label = f"the tool {name}"
    if markup is None or name not in calls.parameters:
        is_lax = name in calls.constraint.lax
        return JsonConstraint(_ANY_OBJECT) if is_lax else JsonConstraint(schema, label=label)
    parameters = calls.parameters[name]
    arguments = []
    for key in sorted(parameters, key=str.lower) if markup.sorts_keys else parameters:
        json_value = JsonConstraint(schema, ("properties", key), label)
        values = [
            _build_value_rule(form, json_value, parameters[key].options)
            for form in list_value_forms(markup, key, parameters[key])
        ]
        rule = _concatenate(*_match_loosely(markup.before_key), LiteralRule(key), _choose(values))
        arguments.append((rule, parameters[key].required))
    empty = _concatenate(*_match_loosely(markup.empty))
    if not arguments:
        return empty
    listed = _build_argument_list(arguments, markup)
    listed = _concatenate(*_match_loosely(markup.start), listed, *_match_loosely(markup.end))
    return listed if any(required for _, required in arguments) else _choose([listed, empty])


def _build_argument_list(
    arguments: Sequence[tuple[GrammarRule, bool]], markup: ArgumentMarkup
) -> GrammarRule:
    """Return a rule for at least one of `arguments`, in order, with all that are required."""

    def append(rule: GrammarRule, required: bool) -> GrammarRule:
        separated = _concatenate(*_match_loosely(markup.separator), rule)
        return separated if required else OptionalRule(separated)

    first, is_required = arguments[0]
    if is_required or len(arguments) == 1:
        return _concatenate(first, *starmap(append, arguments[1:]))
    if not (markup.separator or markup.start or markup.end or markup.empty).strip():
        return _concatenate(*starmap(append, arguments))  # Here it does no harm if none is present.
    # The first argument that is present has no separator. Halving keeps the rule near linear size.
    head, tail = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
    choices = [_concatenate(_build_argument_list(head, markup), *starmap(append, tail))]
    if not any(required for _, required in head):
        choices.append(_build_argument_list(tail, markup))
    return _choose(choices)


def _build_value_rule(
    value: ValueForm, json_value: JsonConstraint, options: tuple[str, ...]
) -> GrammarRule:
    """Return the rule for all that follows an argument's key."""
    before, closer = _match_loosely(value.markup.before.rstrip()), _match_exactly(value.closer)
    if value.form in ("json", "null"):
        literal = json_value if value.form == "json" else LiteralRule("null")
        return _concatenate(*before, _WHITESPACE, literal, closer and _WHITESPACE, closer)
    if options:
        space = get_leading_space(value.markup.after)
        padding = OptionalRule(LiteralRule(space)) if space else None
        return _concatenate(*before, padding, ChoiceConstraint(options), padding, closer)
    text = _concatenate(
        FreeTextRule(until=value.text_end),
        _match_exactly(value.closer.removeprefix(value.text_end)),
    )
    if value.continuation:
        text = RepeatRule(text, RegexConstraint(value.continuation))
    return _concatenate(*before, text)


def _match_exactly(text: str) -> LiteralRule | None:
    return LiteralRule(text) if text else None


def _match_loosely(markup: str) -> list[GrammarRule]:
    """Return rules that match `markup`, in which each run of whitespace is optional."""
    rules: list[GrammarRule] = []
    for piece in filter(None, re.split(r"(\s+|\$id|\$index)", markup)):
        if piece.isspace():
            rules.append(OptionalRule(RegexConstraint(rf"[ \n]{{1,{max(len(piece), 2)}}}")))
        else:
            rules.append(_PLACEHOLDER_RULES.get(piece) or LiteralRule(piece))
    return rules


def _match_any_start(markup: str) -> GrammarRule | None:
    """Return a rule for closing markup, which may stop before any of its tags.

    Its last tags may end the model's turn, and the model then writes a stop token in their place.
    """
    atoms = split_atoms(markup.rstrip())
    first_tag = next((n for n, atom in enumerate(atoms) if is_tag(atom)), None)
    if first_tag is None:
        return OptionalRule(_concatenate(*_match_loosely(markup))) if atoms else None
    before, tag, rest = (
        "".join(atoms[:first_tag]),
        atoms[first_tag],
        "".join(atoms[first_tag + 1 :]),
    )
    from_tag = OptionalRule(_concatenate(LiteralRule(tag), _match_any_start(rest)))
    return OptionalRule(_concatenate(*_match_loosely(before), from_tag)) if before else from_tag


def _choose(rules: Sequence[GrammarRule]) -> GrammarRule:
    return rules[0] if len(rules) == 1 else AlternativesRule(tuple(rules))


def _concatenate(*rules: GrammarRule | None) -> GrammarRule:
    present = tuple(rule for rule in rules if rule and rule != _NOTHING)
    return SequenceRule(present) if len(present) > 1 else next(iter(present), _NOTHING)
