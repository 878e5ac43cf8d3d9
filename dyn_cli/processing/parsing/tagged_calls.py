"""Calls whose arguments are plain text between tags, to be typed by the tool's schema."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dyn_cli.processing.parsing.json_calls import load
from dyn_cli.processing.parsing.parts import Call
from dyn_cli.processing.parsing.reader import Malformed, Reader, Scan

_KEY = re.compile(r"[^<>\n]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_SCHEMA_NODES = 256  # references may form cycles


@dataclass(frozen=True, slots=True, kw_only=True)
class Tagged:
    start: str = ""
    after_name: str = ""
    before_key: str
    after_key: tuple[str, ...]
    after_value: str
    end: str
    framed: bool = False
    """Each value is on lines of its own, and just one newline at each end is not part of it."""

    def scan(self, reader: Reader, call: Call) -> Scan[None]:
        yield from reader.expect(self.start)
        yield from call.read_name(reader)
        yield from reader.expect(self.after_name)
        while (yield from reader.accept(self.before_key)):
            key = (yield from reader.word(_KEY)).strip()
            yield from reader.expect(*self.after_key)
            call.write_key(quote(key))
            yield from self._value(reader, call, _types_of(key, call.schema))
        # A model may stop right after the last value.
        if reader.cut_off or not (call.begun and reader.exhausted):
            yield from reader.expect(self.end)
        call.close_keys()

    def _value(self, reader: Reader, call: Call, types: set[str]) -> Scan[None]:
        ends: tuple[str, ...] = (self.after_value,)
        if self.framed:
            yield from reader.take("\n")
            ends = ("\n" + self.after_value, *ends)
        if types == {"string"}:
            call.write('"')
            if not (yield from reader.until(ends, lambda text: call.write(quote(text)[1:-1]))):
                raise Malformed
            call.write('"')
        else:
            parts: list[str] = []
            if not (yield from reader.until(ends, parts.append)):
                raise Malformed
            call.write(quote(_typed("".join(parts), types)))


def quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = load(_PYTHON_WORDS.get(text.strip(), text))
    except Malformed:
        return text
    kind = _JSON_TYPES[type(value)]
    return text if "string" in types and (kind == "string" or kind not in types) else value


def _types_of(key: str, schema: Mapping[str, Any]) -> set[str]:
    """The JSON types that a parameter may have; none if the schema does not say."""
    properties = schema.get("properties")
    types: set[str] = set()
    for node in _alternatives(
        properties.get(key) if isinstance(properties, dict) else None, schema
    ):
        stated = node.get("type")
        types.update(map(str, stated if isinstance(stated, list) else filter(None, [stated])))
        values = [node["const"]] if "const" in node else node.get("enum")
        if isinstance(values, list):
            types.update(_JSON_TYPES[type(value)] for value in values)
    return {"number" if name == "integer" else name for name in types}


def _alternatives(node: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    pending = [node]
    for _ in range(_MAX_SCHEMA_NODES):
        if pending and isinstance(current := pending.pop(), dict):
            yield current
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(branches := current.get(keyword), list):
                    pending += branches
            if isinstance(reference := current.get("$ref"), str):
                target: object = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                pending.append(target)
        elif not pending:
            return
