"""Brings a client's JSON schema into one plain form, and refuses what no library enforces.

In that form every keyword constrains something, and every `$ref` is `#/$defs/NAME`. So a library
sees no draft's spelling, no option meant for itself, and no address that it might fetch.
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
from dyn_cli.grammar.protocol import EVERY_LIBRARY

Node = dict[str, Any]
Schema = Node | bool

_Type = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_EXACT = 2**53  # the libraries hold numbers as doubles
_BOUNDS = dict.fromkeys(("minimum", "exclusiveMinimum"), -_EXACT)
_BOUNDS |= dict.fromkeys(("maximum", "exclusiveMaximum"), _EXACT)
_ONE_SCHEMA = ("additionalProperties", "items", "propertyNames")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties")
_KEYWORDS: dict[str, Any] = {
    **dict.fromkeys(_ONE_SCHEMA, Schema),
    **dict.fromkeys(_SCHEMA_LISTS, Annotated[list[Schema], Meta(min_length=1)]),
    **dict.fromkeys(_SCHEMA_MAPS, dict[str, Schema]),
    **dict.fromkeys(_BOUNDS, int | float),
    **{f"{end}{of}": _Count for end in ("min", "max") for of in ("Length", "Items", "Properties")},
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    "multipleOf": Annotated[int, Meta(gt=0)] | Annotated[float, Meta(gt=0)],
    "type": _Type | Annotated[list[_Type], Meta(min_length=1)],
    "required": list[str],
    "enum": list[Any],
    "const": Any,
}
_BEYOND_GRAMMARS = {
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
# Any other format, such as OpenAPI's `int64`, is only a label.
_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_DEFS = "#/$defs/"


def plain_schema(shape: JsonConstraint) -> Node:
    flattener = _Flattener(json.loads(shape.schema))
    try:
        root = flattener.flatten("".join(f"/{_escaped(key)}" for key in shape.at))
        for node in nodes(root):
            _settle_one_of(node, root)
    except InvalidRequest as error:
        raise InvalidRequest(str(error), EVERY_LIBRARY) from error
    return root


def nodes(schema: Schema) -> Iterator[Node]:
    """Of a plain schema, each before those inside it."""
    if isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _ONE_SCHEMA:
                yield from nodes(value)
            elif keyword in (*_SCHEMA_LISTS, *_SCHEMA_MAPS, "$defs"):
                for inner in value.values() if isinstance(value, dict) else value:
                    yield from nodes(inner)


def types_of(node: Node) -> set[str]:
    """Those that it states."""
    stated = node.get("type", ())
    return {stated} if isinstance(stated, str) else set(stated)


def resolved(schema: Schema, root: Node) -> Node:
    """Past a `$ref`. That may lose keywords beside it, so the result may admit more."""
    for _ in range(len(root.get("$defs", ()))):
        if isinstance(schema, dict) and "$ref" in schema:
            schema = root["$defs"][schema["$ref"].removeprefix(_DEFS)]
    return schema if isinstance(schema, dict) else {}


class _Flattener:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._names: dict[str, str] = {}
        self._pending: list[str] = []

    def flatten(self, pointer: str) -> Node:
        root = self._at(pointer)
        if root is False:
            raise InvalidRequest("the schema admits no value")
        definitions = {}
        while self._pending:
            pointer = self._pending.pop()
            definitions[self._names[pointer]] = self._at(pointer)
        return (root if isinstance(root, dict) else {}) | (
            {"$defs": definitions} if definitions else {}
        )

    def _at(self, pointer: str) -> Schema:
        target, rebased = self._document, False
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                raise InvalidRequest(f"$ref #{pointer} points at nothing") from None
            rebased |= isinstance(target, dict) and isinstance(target.get("$id"), str)
        return self._plain(target, pointer, rebased)

    def _plain(self, schema: Any, pointer: str, rebased: bool) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise InvalidRequest(f"#{pointer} must be a schema, which is an object")
        if schema.get("not") in ({}, True):  # zod's way to say never
            return False
        rebased |= bool(pointer) and "$id" in schema
        node = _constraining(_modern(schema), pointer)
        for keyword, value in node.items():
            where = f"{pointer}/{keyword}"
            if keyword in _ONE_SCHEMA:
                node[keyword] = self._plain(value, where, rebased)
            elif keyword in _SCHEMA_LISTS:
                node[keyword] = [
                    self._plain(s, f"{where}/{n}", rebased) for n, s in enumerate(value)
                ]
            elif keyword in _SCHEMA_MAPS:
                node[keyword] = {
                    key: self._plain(s, f"{where}/{key}", rebased) for key, s in value.items()
                }
            elif keyword == "$ref":
                node[keyword] = self._refer(value, rebased)
        if branches := [branch for branch in node.get("anyOf", ()) if branch is not False]:
            node["anyOf"] = branches
        if node.get("propertyNames") in (True, {}, {"type": "string"}):
            del node["propertyNames"]
        return node

    def _refer(self, reference: str, rebased: bool) -> str:
        if not reference.startswith("#"):
            raise InvalidRequest(
                f"$ref {reference!r} is outside the schema, and dyn fetches nothing. Put what it "
                "names under $defs"
            )
        if rebased or reference[1:2] not in ("", "/"):
            raise InvalidRequest(
                f"$ref {reference!r} depends on an $anchor or an inner $id. Write it as a path "
                "from the root, such as #/$defs/name"
            )
        if (pointer := unquote(reference[1:])) not in self._names:
            self._names[pointer] = f"d{len(self._names)}"
            self._pending.append(pointer)
        return _DEFS + self._names[pointer]


def _escaped(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def _modern(schema: Node) -> Node:
    """From the spellings of drafts 4 to 7, which schema generators still write."""
    node = dict(schema)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    return node


def _constraining(schema: Node, pointer: str) -> Node:
    for keyword in sorted(schema.keys() & _BEYOND_GRAMMARS):
        raise InvalidRequest(f"no grammar backend enforces {keyword}, at #{pointer}. Leave it out")
    node = {}
    for keyword in filter(_KEYWORDS.__contains__, schema):
        value = schema[keyword]
        if _KEYWORDS[keyword] is _Count and isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            node[keyword] = msgspec.convert(value, _KEYWORDS[keyword])
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"#{pointer}/{keyword} is not valid: {error}") from error
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    for keyword in node.keys() & _BOUNDS:
        # Generators write the limits of 64-bit integers, which only rule out what nobody means.
        node[keyword] = (max if "inimum" in keyword else min)(node[keyword], _BOUNDS[keyword])
    for keyword in node.keys() & {*_BOUNDS, "const", "enum", "multipleOf"}:
        if not _is_exact(node[keyword]):
            raise InvalidRequest(f"#{pointer}/{keyword} has a number past 2^53, which would round")
    return node


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= _EXACT


def _settle_one_of(node: Node, root: Node) -> None:
    """A grammar cannot count the branches that match, so they must exclude each other."""
    if "oneOf" in node:
        pairs = combinations([resolved(branch, root) for branch in node["oneOf"]], 2)
        if "anyOf" in node or not all(_keep_apart(a, b, root) for a, b in pairs):
            raise InvalidRequest(
                "no grammar backend enforces oneOf, unless its branches differ in type or in a "
                "constant property. Use anyOf"
            )
        node["anyOf"] = node.pop("oneOf")


def _keep_apart(a: Node, b: Node, root: Node) -> bool:
    """If a property tells them apart, it becomes required. Pydantic's is not, given a default."""
    if _differ_in_value(a, b):
        return True
    if not (types_of(a) == types_of(b) == {"object"}):
        return False
    ours, theirs = a.get("properties", {}), b.get("properties", {})
    for key in filter(theirs.__contains__, ours):
        if _differ_in_value(resolved(ours[key], root), resolved(theirs[key], root)):
            for node in (a, b):
                node["required"] = list(dict.fromkeys([*node.get("required", ()), key]))
            return True
    return False


def _differ_in_value(a: Node, b: Node) -> bool:
    kinds, others = _kinds(a), _kinds(b)
    if kinds and others and not kinds & others:
        return True
    ours, theirs = constants(a), constants(b)
    return bool(ours and theirs) and not any(value in theirs for value in ours)


def _kinds(node: Node) -> set[str]:
    stated = {"number" if name == "integer" else name for name in types_of(node)}
    return stated or {_TYPE_OF.get(type(value), "number") for value in constants(node)}


def constants(node: Node) -> list[Any]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def has_type(value: Any, types: set[str]) -> bool:
    if kind := _TYPE_OF.get(type(value)):
        return kind in types
    return "number" in types or ("integer" in types and value == int(value))
