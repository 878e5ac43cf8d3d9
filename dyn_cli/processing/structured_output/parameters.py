"""Splits a function's JSON schema into parameters, for formats that tag each argument."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

_MAX_PARAMETERS = 64  # Each parameter's rule carries the whole schema, to resolve references.
_TAGGABLE_KEY = re.compile(r"[\w.:/-]+")
_TAGGABLE_OPTION = re.compile(r"[^<\n]+")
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
    return {key: _classify(node, root, key in required) for key, node in properties.items()}


def _classify(schema: Any, root: dict[str, Any], required: bool) -> TaggedParameter:
    node = _strip_annotations(schema)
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
    return TaggedParameter(required, "json")


def _strip_annotations(schema: Any) -> dict[str, Any]:
    """Return a schema without the keywords that constrain nothing."""
    if not isinstance(schema, dict):
        return {}
    return {keyword: value for keyword, value in schema.items() if keyword not in _ANNOTATIONS}
