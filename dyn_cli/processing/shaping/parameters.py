"""A function's parameters, for the formats that write them one by one."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

_MAX_PARAMETERS = 64  # each one's rule carries the whole schema, for its references
_KEY = re.compile(r"[\w.:/-]+")
_LABELS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}


@dataclass(frozen=True, slots=True)
class Parameter:
    required: bool
    form: Literal["text", "text or null", "json"]
    """A string with any condition is written as JSON, where a grammar can hold it to that."""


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
    return {k: Parameter(k in required, _form(v)) for k, v in named.items()} if is_plain else None


def _form(schema: Any) -> Literal["text", "text or null", "json"]:
    node = {k: v for k, v in schema.items() if k not in _LABELS} if isinstance(schema, dict) else {}
    if node == {"type": "string"}:
        return "text"
    nullable = {"type": ["string", "null"]}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
    return "text or null" if node in nullable else "json"
