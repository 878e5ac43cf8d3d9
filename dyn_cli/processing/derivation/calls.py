"""Derives the markup of a model's tool calls."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from dyn_cli.core.output_format import CallMarkup, ContentMarkup, ReasoningMarkup
from dyn_cli.processing.derivation import arguments as tagged
from dyn_cli.processing.derivation.gaps import (
    UnknownLayout,
    find_closer,
    find_common_suffix,
)
from dyn_cli.processing.derivation.reasoning import render_answer
from dyn_cli.processing.derivation.replies import (
    FIRST_NAME,
    ID_PREFIX,
    SECOND_NAME,
    TEXT,
    Reply,
    ReplyRenderer,
)
from dyn_cli.processing.parsers.markup import compile_markup, has_tag, is_tag, split_atoms
from dyn_cli.processing.parsers.writing import Call, write_arguments

_ARGUMENTS = {tagged.LAST_KEY: tagged.LAST_VALUE}
_SLOT = "\0"  # Stands for a call's arguments, with all the markup that belongs to them.
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{tagged.LAST_KEY}"\s*:\s*"{tagged.LAST_VALUE}"\s*\}}')
_NAME_AFTER_ARGUMENTS = re.compile(rf'("\w+"\s*:\s*{_SLOT})(\s*,\s*)("\w+"\s*:\s*"\$name")')

PROBE_CALLS: list[Call] = [(FIRST_NAME, tagged.ALL_ARGUMENTS), (SECOND_NAME, _ARGUMENTS)]
"""Calls with every key that the derivation uses, from which to build the offered tools."""


def derive_calls(
    replies: ReplyRenderer, reasoning: ReasoningMarkup | None, content: ContentMarkup | None
) -> CallMarkup | None:
    """Return the markup with which the template writes calls, or None if it makes no sense."""

    def render(content: str, *arguments: Mapping[str, Any]) -> str:
        calls = list(zip((FIRST_NAME, SECOND_NAME), arguments, strict=False))
        text = render_answer(replies, Reply("", content, calls), reasoning)
        return _insert_placeholders(text)

    try:
        return _derive_calls(render, content.end if content else "")
    except UnknownLayout:
        return None


def _derive_calls(render: Callable[..., str], content_end: str) -> CallMarkup:
    arguments, pattern = None, _JSON_ARGUMENTS
    if not pattern.search(render("", _ARGUMENTS)):
        arguments = tagged.derive_arguments(lambda values: render("", values))
        pattern = re.compile(re.escape(write_arguments(arguments, _ARGUMENTS)))

    def render_gaps(content: str, num_calls: int) -> list[str]:
        text = pattern.sub(_SLOT, render(content, *[_ARGUMENTS] * num_calls))
        return _NAME_AFTER_ARGUMENTS.sub(r"\3\2\1", text).split(_SLOT)

    single, double = render_gaps("", 1), render_gaps("", 2)
    if len(single) != 2 or "$name" not in single[0]:
        raise UnknownLayout
    opening, ending = single[0].lstrip(), single[1].rstrip()
    openings = [opening]
    after_text = render_gaps(TEXT, 1)[0].partition(TEXT)[2]
    if "$name" in after_text:
        openings.append(after_text)
    between = None
    if len(double) == 3:
        # Some templates close the list only if it has several calls.
        ending = double[2].rstrip()
        closer = find_closer(double[1], ending)
        between = double[1].removeprefix(closer)
    else:
        closer = _take_first_closer(ending)
    opener = find_common_suffix(*openings, *filter(None, [between]))
    if "$name" not in opener:
        raise UnknownLayout
    markup = CallMarkup(
        start=opening.removesuffix(opener),
        before_arguments=opener,
        arguments=arguments,
        after_arguments=closer,
        separator=between and between.removesuffix(opener),
        end=ending.removeprefix(closer),
    )
    if len(openings) > 1:
        return replace(markup, start_after_text=openings[1].removesuffix(opener))
    # The template shows no text before calls, but the model may write some if a tag follows it.
    is_marked = has_tag(compile_markup(opening.partition("$name")[0]))
    if is_marked:
        return replace(markup, start_after_text=content_end + markup.start)
    is_separated_by_tag = has_tag(compile_markup(markup.separator or ""))
    return replace(markup, start_after_text=markup.separator) if is_separated_by_tag else markup


def _insert_placeholders(text: str) -> str:
    text = re.sub(f"{FIRST_NAME}|{SECOND_NAME}", "$name", text)
    text = re.sub(rf"{ID_PREFIX}\d", "$id", text)
    # A digit that stands alone counts the calls. The probes' own values have several digits.
    return re.sub(r"(?:(?<![\w.|\uff5c])|(?<=\$name_))[012](?![\w.|\uff5c])", "$index", text)


def _take_first_closer(ending: str) -> str:
    """Return the part of a single call's ending that surely is not the end of the model's turn."""
    atoms = split_atoms(ending)
    tags = [n for n, atom in enumerate(atoms) if is_tag(atom)]
    if not tags:
        return ending
    before_tag = "".join(atoms[: tags[0]])
    return before_tag.rstrip() or before_tag + atoms[tags[0]]
