"""Lists the ways in which a tool call may begin, including those where the model omits some markup.

These rules hold for every format, so a description needs to give only the form that is correct.
"""

import re
from dataclasses import dataclass
from functools import cache

from dyn_cli.core.output_format import CallMarkup
from dyn_cli.processing.parsers.json_calls import JsonCallKeys
from dyn_cli.processing.parsers.markup import (
    FUNCTION_NAME,
    Atoms,
    compile_markup,
    find_marker,
    has_tag,
    is_tag,
    split_atoms,
)

_MEMBER = r'"(\w+)"\s*:\s*("[^"]*"|\$index)'
_OBJECT_START = re.compile(rf'\{{(?P<members>(?:\s*{_MEMBER}\s*,)*)\s*"(?P<key>\w+)"\s*:\s*\Z')
_OBJECT_END = re.compile(rf"(?:\s*,\s*{_MEMBER})*\s*\}}")
_CALL_STARTS = ("$name", "{", "[")


@dataclass(frozen=True, slots=True, kw_only=True)
class CallOpener:
    """One form of the markup that begins a call."""

    markup: CallMarkup
    marker: str
    """The literal text at which to try this opener."""
    required: Atoms
    """The markup that must be there."""
    optional: Atoms = ()
    """The rest of the markup before the arguments, which the model may shorten."""
    object_keys: JsonCallKeys | None = None
    """If set, `required` ends with the opening brace of a JSON object that is the whole call."""
    closer: Atoms
    """The markup that is left of the call after its arguments, or after its object."""
    is_marked: bool
    """Whether a tag comes before the function's name, which sets the call apart from prose."""
    is_complete: bool
    """Whether the model omitted none of the markup before this call's name."""


@dataclass(frozen=True, slots=True)
class CallOpeners:
    """The openers of one tool-call format, by where they may occur. Longer ones come first."""

    at_start: tuple[CallOpener, ...]
    """The openers for the start of the reply, after any reasoning."""
    by_marker: dict[str, tuple[CallOpener, ...]]
    """The openers for the middle of the content."""
    after_call: dict[CallMarkup, tuple[CallOpener, ...]]
    """The openers for the later calls of a list."""

    @property
    def tag_markers(self) -> tuple[str, ...]:
        """The markers that are tags, and so are unlikely to occur in prose."""
        return tuple(marker for marker in self.by_marker if has_tag(compile_markup(marker)))


@cache
def list_openers(variants: tuple[CallMarkup, ...]) -> CallOpeners:
    at_start: list[CallOpener] = []
    anywhere: list[CallOpener] = []
    after_call: dict[CallMarkup, tuple[CallOpener, ...]] = {}
    for markup in variants:
        first = _build_opener(markup, markup.start + markup.before_arguments, is_complete=True)
        complete = [first] if first.is_marked else []
        if markup.start_after_text is not None:
            text = markup.start_after_text + markup.before_arguments
            complete.append(_build_opener(markup, text, is_complete=True, is_in_prose=True))
        shortened = [
            _build_opener(markup, text, is_in_prose=True)
            for start in (markup.start, markup.start_after_text or "")
            for text in _shorten(start + markup.before_arguments)
        ]
        anywhere += [*complete, *filter(_can_be_confirmed, shortened)]
        at_start.append(first)
        after_call[markup] = (
            _build_opener(markup, markup.before_arguments, is_complete=True),
            *(_build_opener(markup, text) for text in _shorten(markup.before_arguments)),
        )
    by_marker: dict[str, tuple[CallOpener, ...]] = {}
    for opener in _sort(anywhere):
        # Only the longest marker at a position is found, so it stands for the shorter ones too.
        by_marker[opener.marker] = tuple(
            other for other in _sort(anywhere) if opener.marker.startswith(other.marker)
        )
    return CallOpeners(_sort(at_start + anywhere), by_marker, after_call)


def _sort(openers: list[CallOpener]) -> tuple[CallOpener, ...]:
    unique = dict.fromkeys(openers)
    return tuple(sorted(unique, key=lambda opener: (not opener.is_complete, -len(opener.required))))


def _can_be_confirmed(shortened: CallOpener) -> bool:
    """Return whether a tag, before the call or after it, would show that it is meant as a call."""
    markup = shortened.markup
    return shortened.is_marked or has_tag(compile_markup(markup.after_arguments + markup.end))


def _shorten(opener: str) -> list[str]:
    """Return what is left of an opener if the model omits one or more of its first tags."""
    atoms = split_atoms(opener.strip())
    last_name = max(n for n, atom in enumerate(atoms) if atom == "$name")
    tags = {n for n in range(last_name) if is_tag(atoms[n])}
    # After a whole tag, the call may go on with its name or its JSON. Other text is too common.
    after_tags = {n + 1 for n in tags if atoms[n][-1] in ">]"}
    untagged = {n for n in after_tags if "".join(atoms[n:]).lstrip().startswith(_CALL_STARTS)}
    return ["".join(atoms[n:]) for n in sorted((tags | untagged) - {0})]


def _build_opener(
    markup: CallMarkup, text: str, *, is_complete: bool = False, is_in_prose: bool = False
) -> CallOpener:
    required, closer = compile_markup(text), compile_markup(markup.after_arguments)
    optional: Atoms = ()
    name_end = required.index("$name") + 1
    is_marked, object_keys = has_tag(required[:name_end]), None
    object_start, object_end = _OBJECT_START.search(text), _OBJECT_END.match(markup.after_arguments)
    # In prose, a brace proves too little to begin reading an object of any shape.
    may_be_object = markup.arguments is None and (is_marked or not is_in_prose)
    if may_be_object and object_start and object_end and "$name" in object_start["members"]:
        required = compile_markup(text[: object_start.start() + 1])
        closer = compile_markup(markup.after_arguments[object_end.end() :])
        members = re.findall(_MEMBER, object_start["members"] + object_end[0])
        object_keys = JsonCallKeys(
            name=frozenset(key for key, value in members if value == '"$name"'),
            arguments=frozenset([object_start["key"], "arguments", "parameters"]),
            ignored=frozenset(["id", "type", *(key for key, _ in members)]),
        )
    elif is_marked:
        # A character that a name may contain, as in `$name:$index`, is needed to find its end.
        end = name_end + bool(FUNCTION_NAME.fullmatch(text.partition("$name")[2][:1] or " "))
        required, optional = required[:end], required[end:]
    return CallOpener(
        markup=markup,
        marker=find_marker(text),
        required=required,
        optional=optional,
        object_keys=object_keys,
        closer=closer,
        is_marked=is_marked,
        is_complete=is_complete,
    )
