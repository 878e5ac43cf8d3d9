"""Derives the markup of arguments that a template writes one by one, and not as a JSON object.

Each probe is a call with two arguments: first one of the type in question, and then a string. The
gap between the two holds the first value's closer, the separator and the markup before a key.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

from msgspec.structs import replace

from dyn_cli.core.output_format import NON_STRING_TYPES, ArgumentMarkup, JsonType, ValueMarkup
from dyn_cli.processing.derivation.gaps import (
    UnknownLayout,
    find_closer,
    find_common_prefix,
    find_common_suffix,
    split_at,
)

RenderCall = Callable[[Mapping[str, Any]], str]
"""Renders one call with these arguments, with `$name` in place of the function's name."""

LAST_KEY, LAST_VALUE = "probe_key_z", "PROBE_LAST"
_STRING, _INNER = "PROBE_STRING", "PROBE_INNER"
_SPECIAL_STRING = "PROBE_FROM<\n\"'&PROBE_TO"
# For each type: a value, and a pattern for all the ways in which templates write that value.
_PROBES: dict[JsonType, tuple[object, str]] = {
    "string": (_STRING, _STRING),
    "number": (73519, "73519"),
    "boolean": (True, "true|True"),
    "array": ([_INNER], rf"\[[^\[\]]*{_INNER}[^\[\]]*\]"),
    "object": ({"probe_member": _INNER}, rf"\{{[^{{}}]*{_INNER}[^{{}}]*\}}"),
    "null": (None, "null|None"),
}
ALL_ARGUMENTS = {
    **{f"probe_key_{json_type}": value for json_type, (value, _) in _PROBES.items()},
    LAST_KEY: LAST_VALUE,
}


def derive_arguments(render: RenderCall) -> ArgumentMarkup:
    """Return the markup of a call's arguments, or raise `UnknownLayout`."""
    key = "probe_key_string"
    text = render({key: _STRING, LAST_KEY: LAST_VALUE})
    lead, _, between, _, ending = split_at(text, key, _STRING, LAST_KEY, LAST_VALUE)
    after_name = lead.rpartition("$name")[2]
    between, ending = between.replace(key, "$key"), ending.replace(LAST_KEY, "$key")
    closer = find_closer(between, ending)
    before_next_key = between.removeprefix(closer)
    before_key = find_common_suffix(after_name, before_next_key)
    if not between:
        raise UnknownLayout  # Nothing would tell where one argument ends and the next begins.

    # What a call without arguments shares with this one belongs to the call.
    without_arguments = render({}).split("$name", lead.count("$name"))[-1]
    after_name, ending = after_name.removesuffix(before_key), ending.removeprefix(closer)
    call_opener = find_common_prefix(after_name, without_arguments)
    without_arguments = without_arguments.removeprefix(call_opener)
    call_closer = find_common_suffix(ending, without_arguments)
    in_reverse = render({LAST_KEY: LAST_VALUE, key: _STRING})
    markup = ArgumentMarkup(
        start=after_name.removeprefix(call_opener),
        before_key=before_key,
        values=_derive_values(render, before_next_key),
        separator=before_next_key.removesuffix(before_key),
        end=ending.removesuffix(call_closer),
        empty=without_arguments.removesuffix(call_closer),
        sorts_keys=in_reverse.find(_STRING) < in_reverse.find(LAST_VALUE),
    )
    return _add_array_markup(markup, render)


def _render_value(render: RenderCall, json_type: JsonType, value: object) -> str:
    """Return the text from the first argument's key to the second argument's key."""
    key = f"probe_key_{json_type}"
    return split_at(render({key: value, LAST_KEY: LAST_VALUE}), key, LAST_KEY)[1].replace(
        key, "$key"
    )


def _derive_values(render: RenderCall, before_next_key: str) -> tuple[ValueMarkup, ...]:
    """Return each way to write a value. A plain string's comes first."""

    def split_value(json_type: JsonType, value: object, pattern: str) -> tuple[str, str, str]:
        text = _render_value(render, json_type, value).removesuffix(before_next_key)
        # A type's name in the markup, such as `type="null"`, comes before the value.
        found = re.fullmatch(rf"(.*)({pattern})(.*)", text, re.DOTALL)
        if not found:
            raise UnknownLayout
        return found[1], found[2], found[3]

    types_by_markup: dict[tuple[str, str], list[JsonType]] = {}
    for json_type, (value, pattern) in _PROBES.items():
        with suppress(UnknownLayout):
            before, _, after = split_value(json_type, value, pattern)
            types_by_markup.setdefault((before, after), []).append(json_type)
    values = [ValueMarkup(*around, tuple(types)) for around, types in types_by_markup.items()]
    if not values or "string" not in values[0].types:
        raise UnknownLayout
    with suppress(UnknownLayout):
        before, written, after = split_value("string", _SPECIAL_STRING, "PROBE_FROM.*PROBE_TO")
        special = ValueMarkup(before, after, ("string",), _find_escaping(written))
        if (before, after) == (values[0].before, values[0].after):
            values[0] = replace(values[0], escaping=special.escaping)
        else:
            values.append(special)
    quote = values[0].after
    if quote in ("'", '"') and all(value.after for value in values):
        # This template quotes every value, but a model that knows Python may not.
        values.append(ValueMarkup(values[0].before.removesuffix(quote), "", NON_STRING_TYPES))
    elif values[0].before == "=" and not quote:  # And this one quotes nothing, not even strings.
        values += (ValueMarkup(f"={mark}", mark, ("string",), "backslash") for mark in "'\"")
    return tuple(values)


def _find_escaping(written: str) -> Literal["none", "backslash", "xml"]:
    if "\\" in written:
        return "backslash"
    return "xml" if "&lt;" in written or "&amp;" in written else "none"


def _add_array_markup(markup: ArgumentMarkup, render: RenderCall) -> ArgumentMarkup:
    """Find out whether an array has the model's own quotation marks, or consists of tags."""
    text = _render_value(render, "array", [_INNER])
    quoted = re.search(rf"\[\s*([^\s\['\"]\S*){_INNER}\1\s*\]", text)
    if quoted:
        return replace(markup, quote=quoted[1])
    plain = markup.values[0]
    item = re.search(rf"{re.escape(markup.before_key)}(\w+){re.escape(plain.before)}{_INNER}", text)
    if not item:
        return markup
    types = (*plain.types, "array", "object", "null")
    nested = replace(plain, types=tuple(dict.fromkeys(types)))
    scalars = (value for value in markup.values[1:] if not {"array", "object"} & {*value.types})
    return replace(markup, values=(nested, *scalars), array_item=item[1])
