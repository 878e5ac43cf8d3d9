"""Restricts a JSON schema to the subset that xgrammar enforces.

Each check here closes a gap through which xgrammar would let invalid output. The tests generate
random output from the accepted schemas and validate it, to show that no other gap is left.
"""

import re
from typing import NoReturn

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.grammar.schema import (
    SchemaNode,
    get_constants,
    get_types,
    has_type,
    iter_nodes,
    resolve_ref,
)

_BOUND_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KEYWORDS_BY_TYPE = {
    "null": set(),
    "boolean": set(),
    "number": {*_BOUND_KEYWORDS, "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    },
}
# xgrammar reads one of these keywords, and ignores every keyword beside it.
_STANDALONE_KEYWORDS = {"$ref", "anyOf", "allOf", "const", "enum"}
_SUPPORTED_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
}
_MAX_BOUND_DECIMALS = 6

_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^]\\])*]|\\.", re.DOTALL)
# Finds, in a regex, a character that JSON must escape or an escape that may stand for one.
_NEEDS_JSON_ESCAPE = re.compile(r'["\x00-\x1f]|\\[\\nrtfvxuc0]')
# Any character that JSON need not escape. A negated class would also match broken UTF-8.
_UNESCAPED_CHARACTER = "[ !#-\\[\\]-\ud7ff\ue000-\U0010ffff]"


def restrict_schema(schema: SchemaNode) -> None:
    """Tighten a normalized schema in place until xgrammar enforces all of it, or reject it."""
    for node in iter_nodes(schema):
        keywords = node.keys() - {"$defs"}
        standalone = keywords & _STANDALONE_KEYWORDS
        if standalone:
            _check_standalone(node, min(standalone), keywords)
        elif keywords:
            _restrict_by_type(node, schema)


def check_regex(pattern: str) -> None:
    """Reject a regular expression that xgrammar would misread or crash on."""
    if "\0" in pattern:  # xgrammar would crash
        _reject("a NUL in a pattern")
    if re.search(r"(?<!\\)\[\^?]", pattern):
        _reject("an empty class in a pattern; for any character, write [\\s\\S]")
    # Blank out classes and escapes, inside which the characters below have no special meaning.
    outline = _CLASS_OR_ESCAPE.sub("_", pattern)
    if re.search(r"\(\?<?[=!]", outline):
        _reject("a look-around in a pattern")
    if re.search(r".\^|\$.", outline, re.DOTALL):
        _reject("an anchor inside a pattern")


def _reject(what: str) -> NoReturn:
    raise InvalidRequest(f"it cannot enforce {what}")


def _check_standalone(node: SchemaNode, keyword: str, keywords: set[str]) -> None:
    """Reject a node in which one of the `_STANDALONE_KEYWORDS` would hide other keywords."""
    ignored = keywords - {keyword}
    if keyword in ("const", "enum"):
        types = get_types(node)
        if all(has_type(value, types) for value in get_constants(node)):
            ignored.discard("type")  # the constants already imply it
    if ignored:
        _reject(f"{min(ignored)} beside {keyword}")
    if keyword == "allOf" and len(node[keyword]) > 1:
        _reject("allOf with several branches")


def _restrict_by_type(node: SchemaNode, root: SchemaNode) -> None:
    """Check the keywords of each type that a node allows, and spell out JSON Schema's defaults."""
    node.setdefault("type", list(_KEYWORDS_BY_TYPE))
    types = get_types(node)
    if types & {"integer", "number"} and "multipleOf" in node:
        _reject("multipleOf")
    for bound in node.keys() & _BOUND_KEYWORDS:
        if round(node[bound], _MAX_BOUND_DECIMALS) != node[bound]:
            _reject(f"a {bound} with over {_MAX_BOUND_DECIMALS} decimals")
    if "string" in types:
        _restrict_string(node)
    if "array" in types:
        node.setdefault("items", True)
    if "object" in types:
        _restrict_object(node, root)


def _restrict_string(node: SchemaNode) -> None:
    keywords = sorted(node.keys() & _KEYWORDS_BY_TYPE["string"])
    if len(keywords) > 1 and keywords != ["maxLength", "minLength"]:
        _reject(f"{' and '.join(keywords)} together")
    if "format" in node:
        if node["format"] not in _SUPPORTED_FORMATS:
            _reject(f"the format {node['format']}")
    elif "pattern" in node:
        check_regex(node["pattern"])
        if _NEEDS_JSON_ESCAPE.search(node["pattern"]):
            _reject("a pattern with characters that JSON escapes")
    elif keywords:
        # xgrammar's own length limits let raw control characters through, so use a pattern.
        min_length, max_length = node.pop("minLength", 0), node.pop("maxLength", "")
        node["pattern"] = f"^{_UNESCAPED_CHARACTER}{{{min_length},{max_length}}}$"


def _restrict_object(node: SchemaNode, root: SchemaNode) -> None:
    properties = node.get("properties", {})
    if set(node.get("required", ())) - properties.keys():
        _reject("required for a key that is not in properties")
    if "patternProperties" in node:
        _reject("patternProperties")
    node.setdefault("additionalProperties", True)
    if properties:
        # An additional key could repeat a declared one, with a value that breaks its schema.
        if node["additionalProperties"] not in (True, False, {}):
            _reject("a schema for additionalProperties beside properties")
        node["additionalProperties"] = False
    allows_additional = node["additionalProperties"] is not False
    # xgrammar counts a repeated key twice, so it can be sure of only one additional key.
    if allows_additional and node.get("minProperties", 0) > len(node.get("required", ())) + 1:
        _reject("minProperties")
    if "propertyNames" in node:
        names_schema = resolve_ref(node["propertyNames"], root)
        if not allows_additional or not _allows_only_strings(names_schema):
            _reject("propertyNames, unless it is of type string and alone defines the keys")


def _allows_only_strings(node: SchemaNode) -> bool:
    constants = get_constants(node)
    if constants:
        return all(isinstance(value, str) for value in constants)
    return get_types(node) == {"string"}
