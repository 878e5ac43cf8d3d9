"""Calls whose arguments are plain text between tags, to be typed by the tool's schema."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dyn_cli.processing.parsers.parts import Call
from dyn_cli.processing.parsers.reader import MalformedOutput, Reader, Scan
from dyn_cli.processing.parsers.values import load_json, load_python, quote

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
        ahead = ""
        while ahead == self.before_key or (
            not ahead and (yield from reader.accept(self.before_key))
        ):
            key = (yield from reader.word(_KEY)).strip()
            yield from reader.expect(*self.after_key)
            call.write_key(quote(key))
            ahead = yield from self._value(reader, call, _types_of(key, call.schema))
        # A model may stop right after the last value.
        if not ahead and (reader.cut_off or not (call.begun and reader.exhausted)):
            yield from reader.expect(self.end)
        call.close_keys()

    def _value(self, reader: Reader, call: Call, types: set[str]) -> Scan[str]:
        """If the model left the value unclosed, returns the tag that ended it."""
        ends: tuple[str, ...] = (self.after_value,)
        if self.framed:
            yield from reader.take("\n")
            ends = (*(f"\n{tag}" for tag in (self.after_value, self.before_key, self.end)), *ends)
        if types == {"string"}:
            call.write('"')
            end = yield from reader.until(ends, lambda text: call.write(quote(text)[1:-1]))
            if not end:
                raise MalformedOutput
            call.write('"')
        else:
            parts: list[str] = []
            if not (end := (yield from reader.until(ends, parts.append))):
                raise MalformedOutput
            call.write(quote(_typed("".join(parts), types)))
        return end.lstrip("\n").removeprefix(self.after_value)


def _typed(text: str, types: set[str]) -> Any:
    with suppress(MalformedOutput):
        value = load_json(text)
        kind = _JSON_TYPES[type(value)]
        return text if "string" in types and (kind == "string" or kind not in types) else value
    with suppress(MalformedOutput):  # Jinja prints values as Python does, and models learn that
        value = load_python(text)
        if _JSON_TYPES[type(value)] in (types or {"boolean", "null"}) - {"string"}:
            return value
    return text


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
