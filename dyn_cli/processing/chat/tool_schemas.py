"""Simpler forms of a tool, for templates that fail on some JSON schemas.

Templates that write tools as Python or TypeScript signatures often fail on a list of types, a
`$ref`, a boolean schema or a missing description. Only the prompt has the simpler form: parsing and
structured output still use the client's schema.
"""

import json
from collections.abc import Iterator
from typing import Any

Tool = dict[str, Any]

_SCALAR_TYPES = ("string", "number", "integer", "boolean")


def iter_simpler_tools(tool: Tool) -> Iterator[Tool]:
    """Yield ever simpler forms of a tool. What they drop from the schema goes into descriptions."""
    function = tool["function"]
    schema, description = function.get("parameters") or {}, _to_text(function.get("description"))

    def build(properties: dict[str, Any], rest_of_schema: dict[str, Any]) -> Tool:
        given = schema.get("required")
        required = [name for name in properties if isinstance(given, list) and name in given]
        simpler = {
            "name": function["name"],
            "description": _append_schema(description, rest_of_schema),
            "parameters": {"type": "object", "properties": properties, "required": required},
        }
        return {"type": "function", "function": simpler}

    properties = schema.get("properties")
    if isinstance(properties, dict):
        flat = {name: _flatten_property(value) for name, value in properties.items()}
        yield build(flat, _omit(schema, "type", "properties", "required"))
    yield build({}, schema)


def _flatten_property(schema: object) -> dict[str, Any]:
    """Return a schema with one type and a description, and with nothing nested in it."""
    if not isinstance(schema, dict):
        return {"type": "string", "description": _append_schema("", schema)}
    kind = _guess_type(schema)
    rest = _omit(schema, "description", *(["type"] if schema.get("type") == kind else []))
    flat = {"type": kind, "description": _append_schema(_to_text(schema.get("description")), rest)}
    if kind == "array":
        return flat | {"items": {"type": _guess_type(schema.get("items"))}}
    return flat


def _guess_type(schema: object) -> str:
    match schema:
        case {"type": str(kind)} if kind in (*_SCALAR_TYPES, "array", "object"):
            return kind
        case {"type": list(kinds)}:
            return _guess_type({"type": next((kind for kind in kinds if kind != "null"), None)})
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]} | {"allOf": [first, *_]}:
            return _guess_type(first)
        case {"$ref": _} | {"properties": _}:
            return "object"
    return "string"


def _append_schema(description: str, schema: object) -> str:
    return description if schema == {} else f"{description} JSON schema: {_to_text(schema)}".strip()


def _omit(schema: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keys}


def _to_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
