"""Gives unquoted argument values their types, by the tool's JSON schema.

Text between tags has no type of its own: `007` may be a string or a number.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dyn_cli.core.output_format import JsonType
from dyn_cli.processing.parsers.reader import MalformedOutput
from dyn_cli.processing.parsers.values import load_json, load_python

JSON_TYPES: dict[type, JsonType] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_EMPTY_VALUES: dict[str, object] = {"array": [], "object": {}, "null": None}
_MAX_SCHEMA_NODES = 256  # A schema's references may form a cycle.


@dataclass(frozen=True, slots=True)
class ValueSchema:
    """The subschemas that describe one value. There are none if the tool's schema is silent."""

    nodes: tuple[Mapping[str, Any], ...]
    root: Mapping[str, Any]

    @classmethod
    def from_root(cls, root: Mapping[str, Any]) -> "ValueSchema":
        return cls(tuple(_iter_subschemas([root], root)), root)

    def get_property(self, key: str) -> "ValueSchema":
        found = [_get_properties(node).get(key) for node in self.nodes]
        if not any(found):
            found = [node.get("additionalProperties") for node in self.nodes]
        return ValueSchema(tuple(_iter_subschemas(found, self.root)), self.root)

    def get_items(self) -> "ValueSchema":
        found = [node.get("items") for node in self.nodes]
        return ValueSchema(tuple(_iter_subschemas(found, self.root)), self.root)

    @property
    def keys(self) -> set[str]:
        return {key for node in self.nodes for key in _get_properties(node)}

    @property
    def types(self) -> set[str]:
        """The JSON types that the value may have, or an empty set if the schema is silent."""
        types: set[str] = set()
        for node in self.nodes:
            declared = node.get("type")
            if isinstance(declared, list):
                types.update(map(str, declared))
            elif declared:
                types.add(str(declared))
            values = [node["const"]] if "const" in node else node.get("enum")
            if isinstance(values, list):
                types.update(JSON_TYPES[type(value)] for value in values)
        return {"number" if name == "integer" else name for name in types}


def convert_value(text: str, types: Collection[str]) -> Any:
    """Return the value that `text` stands for, given the JSON types that it may have."""
    if not text and "string" not in types:  # This is how nested tags write an empty value.
        return next((value for name, value in _EMPTY_VALUES.items() if name in types), text)
    with suppress(MalformedOutput):
        value = load_json(text)
        json_type = JSON_TYPES[type(value)]
        if "string" in types and (json_type == "string" or json_type not in types):
            return text
        return value
    # Jinja templates print values in Python's syntax, such as `True`, and models learn that.
    with suppress(MalformedOutput):
        value = load_python(text)
        if JSON_TYPES[type(value)] in set(types or ("boolean", "null")) - {"string"}:
            return value
    return text


def _get_properties(node: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = node.get("properties")
    return properties if isinstance(properties, dict) else {}


def _iter_subschemas(schemas: list[Any], root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield `schemas` and the schemas that they reach by `anyOf`, `oneOf`, `allOf` and `$ref`."""
    pending = list(schemas)
    for _ in range(_MAX_SCHEMA_NODES):
        if not pending:
            return
        node = pending.pop()
        if not isinstance(node, dict):
            continue
        yield node
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(node.get(keyword), list):
                pending += node[keyword]
        if isinstance(node.get("$ref"), str):
            target: object = root
            for step in node["$ref"].split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
