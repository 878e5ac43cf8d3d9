"""The part of JSON Schema that xgrammar enforces. The tests walk its grammars to hold this true."""

import re
from typing import NoReturn

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.grammar.schema import Node, constants, has_type, nodes, resolved, types_of

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_BY_TYPE = {
    "null": set(),
    "boolean": set(),
    "number": {*_BOUNDS, "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    },
}
_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
}
_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^]\\])*]|\\.", re.DOTALL)
_NAMES_SUCH_A_CHARACTER = re.compile(r'["\x00-\x1f]|\\[\\nrtfvxuc0]')
_UNESCAPED = "[ !#-\\[\\]-\ud7ff\ue000-\U0010ffff]"  # a negated class admits broken UTF-8
_DECIMALS = 6


def narrow(schema: Node) -> None:
    """Changes a plain schema into one that xgrammar enforces whole, or refuses it."""
    for node in nodes(schema):
        keywords = node.keys() - {"$defs"}
        if alone := keywords & {"$ref", "anyOf", "allOf", "const", "enum"}:
            _check_alone(node, min(alone), keywords)
        elif keywords:
            _check_typed(node, schema)


def check_regex(pattern: str) -> None:
    outline = _CLASS_OR_ESCAPE.sub("_", pattern)
    if "\0" in pattern:  # it would crash
        _refuse("a NUL in a pattern")
    if re.search(r"(?<!\\)\[\^?]", pattern):
        _refuse("an empty class in a pattern; for any character, write [\\s\\S]")
    if re.search(r"\(\?<?[=!]", outline):
        _refuse("a look-around in a pattern")
    if re.search(r".\^|\$.", outline, re.DOTALL):
        _refuse("an anchor inside a pattern")


def _refuse(what: str) -> NoReturn:
    raise InvalidRequest(f"it cannot enforce {what}")


def _check_alone(node: Node, keyword: str, keywords: set[str]) -> None:
    """xgrammar reads one of these keywords, and nothing beside it."""
    others = keywords - {keyword}
    if keyword in ("const", "enum") and all(has_type(v, types_of(node)) for v in constants(node)):
        others.discard("type")
    if others:
        _refuse(f"{min(others)} beside {keyword}")
    if keyword == "allOf" and len(node[keyword]) > 1:
        _refuse("allOf with several branches")


def _check_typed(node: Node, root: Node) -> None:
    node.setdefault("type", list(_BY_TYPE))
    types = types_of(node)
    if types & {"integer", "number"} and "multipleOf" in node:
        _refuse("multipleOf")
    for bound in node.keys() & _BOUNDS:
        if round(node[bound], _DECIMALS) != node[bound]:
            _refuse(f"a {bound} with over {_DECIMALS} decimals")
    if "string" in types:
        _check_string(node)
    if "array" in types:
        node.setdefault("items", True)
    if "object" in types:
        _check_object(node, root)


def _check_string(node: Node) -> None:
    given = sorted(node.keys() & _BY_TYPE["string"])
    if len(given) > 1 and given != ["maxLength", "minLength"]:
        _refuse(f"{' and '.join(given)} together")
    if node.get("format", "date") not in _FORMATS:
        _refuse(f"the format {node['format']}")
    if "pattern" in node:
        check_regex(node["pattern"])
        if _NAMES_SUCH_A_CHARACTER.search(node["pattern"]):
            _refuse("a pattern with characters that JSON escapes")
    elif given and "format" not in node:  # its own lengths let control characters through
        least, most = node.pop("minLength", 0), node.pop("maxLength", "")
        node["pattern"] = f"^{_UNESCAPED}{{{least},{most}}}$"


def _check_object(node: Node, root: Node) -> None:
    named = node.get("properties", {})
    if set(node.get("required", ())) - named.keys():
        _refuse("required for a key that is not in properties")
    if "patternProperties" in node:
        _refuse("patternProperties")
    others = node.setdefault("additionalProperties", True)
    if named:  # another key could repeat one of these, with a value that does not fit it
        if others not in (True, False, {}):
            _refuse("a schema for additionalProperties beside properties")
        others = node["additionalProperties"] = False
    is_open = others is not False
    if is_open and node.get("minProperties", 0) > len(node.get("required", ())) + 1:
        _refuse("minProperties")  # it counts a repeated key twice
    if "propertyNames" in node:
        names = resolved(node["propertyNames"], root)
        if not is_open or not _is_string(names):
            _refuse("propertyNames, unless it is of type string and alone names the keys")


def _is_string(node: Node) -> bool:
    values = constants(node)
    return all(isinstance(v, str) for v in values) if values else types_of(node) == {"string"}
