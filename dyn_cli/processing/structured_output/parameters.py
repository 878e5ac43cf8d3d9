"""Splits a function's JSON schema into parameters, for formats that tag each argument."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from dyn_cli.core.output_format import NON_STRING_TYPES, ArgumentMarkup, JsonType, ValueMarkup
from dyn_cli.processing.parsers.markup import compile_markup, has_tag
from dyn_cli.processing.parsers.schema_types import ValueSchema

_MAX_PARAMETERS = 64  # Each parameter's rule carries the whole schema, to resolve references.
_TAGGABLE_KEY = re.compile(r"[\w.:/-]+")
_TAGGABLE_OPTION = re.compile(r"[^<\n]+")
_CONTINUATION = r" [^\s<]|[`'\".,;:)]"  # Prose that goes on in the same line.
_NULLABLE_STRINGS = {"type": ["string", "null"]}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}


@dataclass(frozen=True, slots=True)
class TaggedParameter:
    """The way one parameter's value is written between its tags."""

    required: bool
    form: Literal["text", "text or null", "json"]
    """A string with a pattern or a length limit is `json`, because only then is that enforced."""
    options: tuple[str, ...] = ()
    """The allowed values, if the parameter is an enum of strings."""
    json_type: JsonType = "object"
    """The type whose markup surrounds a value of the form `json`."""


class ValueForm(NamedTuple):
    """One way in which a grammar lets the model write one parameter's value."""

    form: Literal["text", "text or null", "json", "null"]
    markup: ValueMarkup
    closer: str
    """The markup after the value, without its padding."""
    text_end: str
    """The beginning of `closer` at which unquoted text ends."""
    continuation: str
    """A regular expression for what shows, after `closer`, that the text only quotes it."""


def list_value_forms(
    markup: ArgumentMarkup, key: str, parameter: TaggedParameter
) -> list[ValueForm]:
    """Return the ways to write a parameter's value, those with longer markup first."""

    def build(
        form: Literal["text", "text or null", "json", "null"], value: ValueMarkup
    ) -> ValueForm:
        closer, before_key = (
            value.after.strip().replace("$key", key),
            value.after.partition("$key")[0],
        )
        text_end = before_key.strip() if has_tag(compile_markup(before_key)) else closer
        following = (markup.separator + markup.before_key).lstrip()
        is_quotable = closer.startswith("</") and following.startswith("<")
        return ValueForm(form, value, closer, text_end, _CONTINUATION if is_quotable else "")

    def find_for_json(json_type: JsonType) -> ValueMarkup:
        unquoted = [value for value in markup.values if value.after[:1] not in ("'", '"')]
        return next((v for v in unquoted if json_type in v.types), (unquoted or markup.values)[-1])

    text = markup.values[0]
    # A JSON string is also a Python string, so formats with plain quotation marks need no text.
    has_raw_text = text.escaping == "none" and has_tag(compile_markup(text.after))
    if parameter.form == "json" or not has_raw_text:
        return [build("json", find_for_json(parameter.json_type))]
    if parameter.form == "text" or "null" in text.types:
        return [build(parameter.form, text)]
    forms = build("text", text), build("null", find_for_json("null"))
    return sorted(forms, key=lambda form: -len(form.markup.before))


def find_tagged_parameters(schema: str) -> dict[str, TaggedParameter] | None:
    """Return a function's parameters by name, or None if tags cannot express its schema.

    Tags can express a schema only if checking each argument on its own validates the whole object.
    """
    root = json.loads(schema)
    properties, required = root.get("properties"), root.get("required", [])
    is_taggable = (
        root.keys() - _ANNOTATIONS <= {"type", "properties", "required", "additionalProperties"}
        and root.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and len(properties) <= _MAX_PARAMETERS
        and all(map(_TAGGABLE_KEY.fullmatch, properties))
        and all(isinstance(key, str) and key in properties for key in required)
    )
    if not is_taggable:
        return None
    return {key: _classify(key, root, key in required) for key in properties}


def _classify(key: str, root: dict[str, Any], required: bool) -> TaggedParameter:
    node = _strip_annotations(root["properties"][key])
    match node, root:
        case {"$ref": str(reference)}, {"$defs": dict(definitions)} if len(node) == 1:
            node = _strip_annotations(definitions.get(reference.removeprefix("#/$defs/")))
    if node == {"type": "string"}:
        return TaggedParameter(required, "text")
    if node in _NULLABLE_STRINGS:
        return TaggedParameter(required, "text or null")
    match {"type": "string"} | node:
        case {"type": "string", "enum": [_, *_] as options, **rest} if not rest and all(
            isinstance(option, str) and _TAGGABLE_OPTION.fullmatch(option) for option in options
        ):
            return TaggedParameter(required, "text", tuple(options))
    types = ValueSchema.from_root(root).get_property(key).types
    declared = [name for name in NON_STRING_TYPES if name in types]
    return TaggedParameter(required, "json", json_type=declared[0] if declared else "object")


def _strip_annotations(schema: Any) -> dict[str, Any]:
    """Return a schema without the keywords that constrain nothing."""
    if not isinstance(schema, dict):
        return {}
    return {keyword: value for keyword, value in schema.items() if keyword not in _ANNOTATIONS}
