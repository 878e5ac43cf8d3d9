"""Normalizes a client's JSON schema, and rejects the keywords that no grammar library enforces.

In a normalized schema, every keyword constrains the output, and every `$ref` is `#/$defs/NAME`. So
a library never sees an old draft's spelling, an option aimed at the library itself (such as
`x-guidance`), or a URL that it might fetch.
"""

import json
from collections.abc import Iterator
from itertools import combinations
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import msgspec
from msgspec import Meta

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import JsonConstraint
from dyn_cli.grammar.protocol import REJECTED_BY_ALL_LIBRARIES

SchemaNode = dict[str, Any]
Schema = SchemaNode | bool

_TypeName = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_MAX_EXACT_INTEGER = 2**53  # the libraries hold numbers as doubles
# The keywords that bound a number, each with the most extreme value that it is allowed.
_BOUND_LIMITS = {
    **dict.fromkeys(("minimum", "exclusiveMinimum"), -_MAX_EXACT_INTEGER),
    **dict.fromkeys(("maximum", "exclusiveMaximum"), _MAX_EXACT_INTEGER),
}
# The keywords whose value is one schema, a list of schemas, and a map from names to schemas.
_SCHEMA_KEYWORDS = ("additionalProperties", "items", "propertyNames")
_SCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties")
# The keywords that are kept, each with the type that its value must have.
_KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(_SCHEMA_KEYWORDS, Schema),
    **dict.fromkeys(_SCHEMA_LIST_KEYWORDS, Annotated[list[Schema], Meta(min_length=1)]),
    **dict.fromkeys(_SCHEMA_MAP_KEYWORDS, dict[str, Schema]),
    **dict.fromkeys(_BOUND_LIMITS, int | float),
    **dict.fromkeys(("minLength", "minItems", "minProperties"), _Count),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), _Count),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    "multipleOf": Annotated[int, Meta(gt=0)] | Annotated[float, Meta(gt=0)],
    "type": _TypeName | Annotated[list[_TypeName], Meta(min_length=1)],
    "required": list[str],
    "enum": list[Any],
    "const": Any,
}
_UNENFORCEABLE_KEYWORDS = {
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
# Any other format, such as OpenAPI's `int64`, is only an annotation, and is dropped.
_STANDARD_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
_JSON_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    str: "string",
    list: "array",
    dict: "object",
}
_DEFS_PREFIX = "#/$defs/"


def normalize_schema(constraint: JsonConstraint) -> SchemaNode:
    """Return a normalized copy of the constraint's schema, which the caller may change."""
    normalizer = _SchemaNormalizer(json.loads(constraint.schema))
    pointer = "".join(f"/{_escape_pointer_token(key)}" for key in constraint.at)
    try:
        root = normalizer.normalize(pointer)
        for node in iter_nodes(root):
            _convert_one_of(node, root)
    except InvalidRequest as error:
        raise InvalidRequest(str(error), REJECTED_BY_ALL_LIBRARIES) from error
    return root


def iter_nodes(schema: Schema) -> Iterator[SchemaNode]:
    """Yield a normalized schema and all its subschemas, each parent before its children."""
    if isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SCHEMA_KEYWORDS:
                yield from iter_nodes(value)
            elif keyword in (*_SCHEMA_LIST_KEYWORDS, *_SCHEMA_MAP_KEYWORDS, "$defs"):
                for inner in value.values() if isinstance(value, dict) else value:
                    yield from iter_nodes(inner)


def get_types(node: SchemaNode) -> set[str]:
    """Return the types that the node's `type` keyword lists, if it has one."""
    stated = node.get("type", ())
    return {stated} if isinstance(stated, str) else set(stated)


def resolve_ref(schema: Schema, root: SchemaNode) -> SchemaNode:
    """Follow a chain of `$ref`s to its target.

    Keywords beside a `$ref` are lost, so the result may allow more values than the schema does.
    """
    for _ in range(len(root.get("$defs", ()))):  # bounded, because references can form a cycle
        if isinstance(schema, dict) and "$ref" in schema:
            schema = root["$defs"][schema["$ref"].removeprefix(_DEFS_PREFIX)]
    return schema if isinstance(schema, dict) else {}


class _SchemaNormalizer:
    """Normalizes one schema document, and moves the target of every `$ref` under `$defs`."""

    def __init__(self, document: Any) -> None:
        self._document = document
        self._def_names: dict[str, str] = {}
        """The name under `$defs` of each JSON pointer that a `$ref` uses."""
        self._pending_pointers: list[str] = []
        """The referenced pointers whose targets have not been normalized yet."""

    def normalize(self, pointer: str) -> SchemaNode:
        """Return the subschema at a JSON pointer, with the definitions that it refers to."""
        root = self._normalize_at(pointer)
        if root is False:
            raise InvalidRequest("the schema admits no value")
        definitions = {}
        while self._pending_pointers:
            pointer = self._pending_pointers.pop()
            definitions[self._def_names[pointer]] = self._normalize_at(pointer)
        node = root if isinstance(root, dict) else {}
        return node | {"$defs": definitions} if definitions else node

    def _normalize_at(self, pointer: str) -> Schema:
        target, has_inner_id = self._document, False
        for token in pointer.split("/")[1:]:
            key = token.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                raise InvalidRequest(f"$ref #{pointer} points at nothing") from None
            has_inner_id |= isinstance(target, dict) and isinstance(target.get("$id"), str)
        return self._normalize_node(target, pointer, has_inner_id)

    def _normalize_node(self, schema: Any, pointer: str, has_inner_id: bool) -> Schema:
        """Normalize one subschema and those inside it. `pointer` locates it for error messages.

        `has_inner_id` is true below a subschema with its own `$id`, which changes the base that
        references are relative to.
        """
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise InvalidRequest(f"#{pointer} must be a schema, which is an object")
        if schema.get("not") in ({}, True):  # how zod writes `never`
            return False
        has_inner_id |= bool(pointer) and "$id" in schema
        node = _extract_constraints(_upgrade_old_drafts(schema), pointer)
        for keyword, value in node.items():
            where = f"{pointer}/{keyword}"
            if keyword in _SCHEMA_KEYWORDS:
                node[keyword] = self._normalize_node(value, where, has_inner_id)
            elif keyword in _SCHEMA_LIST_KEYWORDS:
                node[keyword] = [
                    self._normalize_node(inner, f"{where}/{index}", has_inner_id)
                    for index, inner in enumerate(value)
                ]
            elif keyword in _SCHEMA_MAP_KEYWORDS:
                node[keyword] = {
                    key: self._normalize_node(inner, f"{where}/{key}", has_inner_id)
                    for key, inner in value.items()
                }
            elif keyword == "$ref":
                node[keyword] = self._rewrite_ref(value, has_inner_id)
        branches = [branch for branch in node.get("anyOf", ()) if branch is not False]
        if branches:
            node["anyOf"] = branches
        if node.get("propertyNames") in (True, {}, {"type": "string"}):  # true of every key
            del node["propertyNames"]
        return node

    def _rewrite_ref(self, reference: str, has_inner_id: bool) -> str:
        """Return a reference's normalized form, and queue its target to be normalized."""
        if not reference.startswith("#"):
            raise InvalidRequest(
                f"$ref {reference!r} is outside the schema, and dyn fetches nothing. Put its "
                "target under $defs"
            )
        if has_inner_id or reference[1:2] not in ("", "/"):
            raise InvalidRequest(
                f"$ref {reference!r} depends on an $anchor or an inner $id. Write it as a path "
                "from the root, such as #/$defs/name"
            )
        pointer = unquote(reference[1:])
        if pointer not in self._def_names:
            self._def_names[pointer] = f"d{len(self._def_names)}"
            self._pending_pointers.append(pointer)
        return _DEFS_PREFIX + self._def_names[pointer]


def _escape_pointer_token(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def _upgrade_old_drafts(schema: SchemaNode) -> SchemaNode:
    """Return a copy without the spellings of drafts 4 to 7, which schema generators still write."""
    node = dict(schema)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool):
            is_exclusive = node.pop(exclusive)
            if is_exclusive and inclusive in node:
                node[exclusive] = node.pop(inclusive)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    return node


def _extract_constraints(schema: SchemaNode, pointer: str) -> SchemaNode:
    """Return only the keywords of one node that constrain the output, after validating them."""
    unenforceable = schema.keys() & _UNENFORCEABLE_KEYWORDS
    if unenforceable:
        raise InvalidRequest(
            f"no grammar backend enforces {min(unenforceable)}, at #{pointer}. Leave it out"
        )
    node = {}
    for keyword, value in schema.items():
        if keyword not in _KEYWORD_TYPES:
            continue
        if _KEYWORD_TYPES[keyword] is _Count and isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            node[keyword] = msgspec.convert(value, _KEYWORD_TYPES[keyword])
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"#{pointer}/{keyword} is not valid: {error}") from error
    if node.get("format") not in _STANDARD_FORMATS:
        node.pop("format", None)
    for keyword in node.keys() & _BOUND_LIMITS:
        # Schema generators write the limits of 64-bit integers as bounds. Tighten those instead of
        # rejecting the schema, because nobody wants numbers that large.
        limit = _BOUND_LIMITS[keyword]
        node[keyword] = max(node[keyword], limit) if limit < 0 else min(node[keyword], limit)
    for keyword in node.keys() & {*_BOUND_LIMITS, "const", "enum", "multipleOf"}:
        if not _is_exact(node[keyword]):
            raise InvalidRequest(f"#{pointer}/{keyword} has a number past 2^53, which would round")
    return node


def _is_exact(value: Any) -> bool:
    """Return whether every number in a JSON value is small enough for a double to hold exactly."""
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= _MAX_EXACT_INTEGER


def _convert_one_of(node: SchemaNode, root: SchemaNode) -> None:
    """Replace a node's `oneOf` with `anyOf`, or reject it if its branches can overlap.

    A grammar cannot count how many branches match, so the branches must exclude each other.
    """
    if "oneOf" in node:
        pairs = combinations([resolve_ref(branch, root) for branch in node["oneOf"]], 2)
        if "anyOf" in node or not all(_make_exclusive(a, b, root) for a, b in pairs):
            raise InvalidRequest(
                "no grammar backend enforces oneOf, unless its branches differ in type or in a "
                "constant property. Use anyOf"
            )
        node["anyOf"] = node.pop("oneOf")


def _make_exclusive(a: SchemaNode, b: SchemaNode, root: SchemaNode) -> bool:
    """Return whether no value can match both branches, after tightening them if that helps.

    If a constant property tells two objects apart, it becomes required in both. Pydantic leaves
    such a discriminator optional when it has a default.
    """
    if _are_disjoint(a, b):
        return True
    if not (get_types(a) == get_types(b) == {"object"}):
        return False
    a_properties, b_properties = a.get("properties", {}), b.get("properties", {})
    shared_keys = [key for key in a_properties if key in b_properties]
    for key in shared_keys:
        a_property = resolve_ref(a_properties[key], root)
        b_property = resolve_ref(b_properties[key], root)
        if _are_disjoint(a_property, b_property):
            for node in (a, b):
                node["required"] = list(dict.fromkeys([*node.get("required", ()), key]))
            return True
    return False


def _are_disjoint(a: SchemaNode, b: SchemaNode) -> bool:
    """Return whether two nodes have no type in common, or no constant in common."""
    a_types, b_types = _infer_types(a), _infer_types(b)
    if a_types and b_types and not a_types & b_types:
        return True
    a_values, b_values = get_constants(a), get_constants(b)
    return bool(a_values and b_values) and not any(value in b_values for value in a_values)


def _infer_types(node: SchemaNode) -> set[str]:
    """Return the node's types, or else its constants' types. An integer counts as a number."""
    stated = {"number" if name == "integer" else name for name in get_types(node)}
    return stated or {_JSON_TYPE_NAMES.get(type(value), "number") for value in get_constants(node)}


def get_constants(node: SchemaNode) -> list[Any]:
    """Return the values that the node's `const` or `enum` keyword lists, if it has one."""
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def has_type(value: Any, types: set[str]) -> bool:
    """Return whether a JSON value is of one of these JSON Schema types."""
    if type(value) in _JSON_TYPE_NAMES:
        return _JSON_TYPE_NAMES[type(value)] in types
    return "number" in types or ("integer" in types and value == int(value))
