"""Parses tool calls whose arguments are plain text between XML-like tags.

Such text has no types: `007` may be a string or a number. The tool's JSON schema decides.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dyn_cli.processing.parsers.reader import MalformedOutput, Scan, TextReader
from dyn_cli.processing.parsers.tool_calls import ToolCallWriter
from dyn_cli.processing.parsers.values import dump_json, load_json, load_python

_KEY = re.compile(r"[^<>\n]*")
_JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_SCHEMA_NODES = 256  # A schema's references may form a cycle.


@dataclass(frozen=True, slots=True, kw_only=True)
class TaggedCallSyntax:
    """A call with tagged arguments, which has this structure:

    start NAME after_name (before_key KEY after_key VALUE after_value)* end
    """

    start: str = ""
    after_name: str = ""
    before_key: str
    after_key: tuple[str, ...]
    after_value: str
    end: str
    values_on_own_lines: bool = False
    """Whether a value has a newline before and after it. Those two are not part of the value."""

    def scan(self, reader: TextReader, call: ToolCallWriter) -> Scan[None]:
        yield from reader.expect(self.start)
        yield from call.read_name(reader)
        yield from reader.expect(self.after_name)
        consumed_tag = ""  # The tag that ended the previous value, if the model left it unclosed.
        while consumed_tag == self.before_key or (
            not consumed_tag and (yield from reader.accept(self.before_key))
        ):
            key = (yield from reader.read_run(_KEY)).strip()
            yield from reader.expect(*self.after_key)
            call.write_key(key)
            consumed_tag = yield from self._scan_value(reader, call, _find_types(key, call.schema))
        # A model may stop right after the last value, without the closing tag.
        stopped_after_value = call.has_begun and reader.is_exhausted and not reader.cut_off
        if not consumed_tag and not stopped_after_value:
            yield from reader.expect(self.end)
        call.close_object()

    def _scan_value(self, reader: TextReader, call: ToolCallWriter, types: set[str]) -> Scan[str]:
        """Read one value. If the model left it unclosed, return the tag that ended it instead."""
        ends: tuple[str, ...] = (self.after_value,)
        if self.values_on_own_lines:
            yield from reader.accept_exact("\n")
            ends = (*(f"\n{tag}" for tag in (self.after_value, self.before_key, self.end)), *ends)
        if types == {"string"}:  # The type is certain, so the value can stream.
            call.write('"')
            end = yield from reader.stream_until(ends, call.write_escaped)
            if not end:
                raise MalformedOutput
            call.write('"')
        else:
            pieces: list[str] = []
            end = yield from reader.stream_until(ends, pieces.append)
            if not end:
                raise MalformedOutput
            call.write(dump_json(_convert_value("".join(pieces), types)))
        return end.lstrip("\n").removeprefix(self.after_value)


def _convert_value(text: str, types: set[str]) -> Any:
    """Return the value that `text` stands for, given the JSON types that the schema allows."""
    with suppress(MalformedOutput):
        value = load_json(text)
        json_type = _JSON_TYPES[type(value)]
        if "string" in types and (json_type == "string" or json_type not in types):
            return text
        return value
    # Jinja templates print values in Python's syntax, such as `True`, and models learn that.
    with suppress(MalformedOutput):
        value = load_python(text)
        if _JSON_TYPES[type(value)] in (types or {"boolean", "null"}) - {"string"}:
            return value
    return text


def _find_types(key: str, schema: Mapping[str, Any]) -> set[str]:
    """Return the JSON types that a parameter may have, or an empty set if the schema is silent."""
    properties = schema.get("properties")
    parameter = properties.get(key) if isinstance(properties, dict) else None
    types: set[str] = set()
    for node in _iter_subschemas(parameter, schema):
        declared = node.get("type")
        if isinstance(declared, list):
            types.update(map(str, declared))
        elif declared:
            types.add(str(declared))
        values = [node["const"]] if "const" in node else node.get("enum")
        if isinstance(values, list):
            types.update(_JSON_TYPES[type(value)] for value in values)
    return {"number" if name == "integer" else name for name in types}


def _iter_subschemas(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield `schema` and the schemas that it reaches by `anyOf`, `oneOf`, `allOf` and `$ref`."""
    pending = [schema]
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
