"""A function's parameters, for the formats that write them one by one."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

_MAX_PARAMETERS = 64  # each one's rule carries the whole schema, for its references
_KEY = re.compile(r"[\w.:/-]+")
_OPTION = re.compile(r"[^<\n]+")
_NULLABLE = {"type": ["string", "null"]}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
_LABELS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}


@dataclass(frozen=True, slots=True)
class Parameter:
    required: bool
    form: Literal["text", "text or null", "json"]
    """A string with a pattern or a length is written as JSON, where a grammar can enforce it."""
    options: tuple[str, ...] = ()
    """The only texts that it may be."""


def parameters_of(schema: str) -> dict[str, Parameter] | None:
    """None unless an object fits the schema whenever its values fit their own."""
    root = json.loads(schema)
    named, required = root.get("properties"), root.get("required", [])
    is_plain = (
        root.keys() - _LABELS <= {"type", "properties", "required", "additionalProperties"}
        and root.get("additionalProperties", False) is False
        and isinstance(named, dict)
        and isinstance(required, list)
        and len(named) <= _MAX_PARAMETERS
        and all(map(_KEY.fullmatch, named))
        and all(isinstance(key, str) and key in named for key in required)
    )
    return {k: _parameter(v, root, k in required) for k, v in named.items()} if is_plain else None


def _parameter(schema: Any, root: dict[str, Any], required: bool) -> Parameter:
    node = _unlabelled(schema)
    match node, root:
        case {"$ref": str(reference)}, {"$defs": dict(defined)} if len(node) == 1:
            node = _unlabelled(defined.get(reference.removeprefix("#/$defs/")))
    if node == {"type": "string"}:
        return Parameter(required, "text")
    if node in _NULLABLE:
        return Parameter(required, "text or null")
    match {"type": "string"} | node:
        case {"type": "string", "enum": [_, *_] as options, **rest} if not rest and all(
            isinstance(option, str) and _OPTION.fullmatch(option) for option in options
        ):
            return Parameter(required, "text", tuple(options))
    return Parameter(required, "json")


def _unlabelled(schema: Any) -> dict[str, Any]:
    return {k: v for k, v in schema.items() if k not in _LABELS} if isinstance(schema, dict) else {}
