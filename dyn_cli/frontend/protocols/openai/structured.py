"""Reads every way in which a request can ask for a shape."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dyn_cli.core import grammar as g
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.http.body import is_deeper
from dyn_cli.frontend.protocols.common.fields import Json, convert
from dyn_cli.frontend.protocols.openai.conversation import check_portable

MAX_SHAPE_BYTES = 2**19
_Schema = Json | bool | str
_Options = Annotated[list[str], Meta(min_length=1)]
_Backend = Literal["auto", "xgrammar", "llguidance", "guidance"]
_BACKENDS: dict[str | None, g.GrammarBackend] = {name: name for name in g.GRAMMAR_BACKENDS}
_BACKENDS["guidance"] = "llguidance"  # vLLM's name
_MAX_SCHEMA_DEPTH = 64
_FUNCTION_NAME = re.compile(r"[\w.:/-]+")
_UNSUPPORTED = (
    *("disable_any_whitespace", "disable_additional_properties"),
    *("whitespace_pattern", "structural_tag"),
)
_ANY_OBJECT: Json = {"type": "object"}
_COMBINING = {
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "patternProperties",
    "minProperties",
    "enum",
    "const",
}


class _Named(Struct):
    schema: Json | bool


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Named | None = None
    schema: Json | None = None
    """Beside `json_object`, as llama.cpp has it."""


class _Outputs(Struct, forbid_unknown_fields=True):
    json: _Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Options | None = None
    grammar: str | None = None
    backend: _Backend | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class ShapeFields(Struct, kw_only=True):
    response_format: _ResponseFormat | None = None
    structured_outputs: _Outputs = msgspec.field(default_factory=_Outputs)
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Options | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: _Backend | None = None


class ToolChoice(Struct, frozen=True):
    mode: Literal["none", "auto", "required", "named"]
    names: tuple[str, ...] | None = None
    """The only functions that may be called."""


def read_tool_choice(given: str | Json, tools: Sequence[Json]) -> ToolChoice:
    match given:
        case "none" | "auto" | "required":
            choice = convert({"mode": given}, ToolChoice)
        case {"type": "function", "function": {"name": str(name)}}:
            choice = ToolChoice("named", (name,))
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed},
        }:
            names = [_name_of(tool) for tool in allowed]
            choice = convert({"mode": mode, "names": names}, ToolChoice)
        case _:
            raise InvalidRequest(
                "tool_choice must be none, auto, required, allowed_tools, or "
                '{"type": "function", "function": {"name": "..."}}.',
                "tool_choice",
            )
    offered = list(map(_name_of, tools))
    if choice.mode == "required" and not offered:
        raise InvalidRequest("tool_choice asks for a call, and there are no tools.", "tool_choice")
    for name in set(choice.names or ()) - set(offered):
        raise InvalidRequest(f"tool_choice names {name!r}, which is not in tools.", "tool_choice")
    return choice


def structured_outputs(
    fields: ShapeFields,
    tools: Sequence[Json],
    choice: ToolChoice,
    *,
    parallel: bool,
    strict_level: str = "auto",
) -> g.StructuredOutputs | None:
    """`strict_level` is `--tool-strict-level`, which applies on top of each tool's `strict`."""
    shapes = dict(_shapes(fields))
    if len(set(shapes.values())) > 1:
        raise InvalidRequest(f"{' and '.join(shapes)} each ask for a shape. Keep one.", min(shapes))
    param, content = next(iter(shapes.items()), ("tools", None))
    functions = [
        tool["function"] for tool in tools if _name_of(tool) in (choice.names or [_name_of(tool)])
    ]
    forced = choice.mode in ("required", "named")
    calls = None
    if strict_level == "parameter":
        functions = [function | {"strict": True} for function in functions]
    is_strict = strict_level != "auto" or any(function.get("strict") for function in functions)
    if functions and (content or forced or choice.names or is_strict):
        schemas = {f["name"]: _arguments(f, exact=forced) for f in functions}
        lax = () if forced else tuple(f["name"] for f in functions if not f.get("strict"))
        several = parallel and choice.mode != "named"
        calls = g.ToolCallConstraint(schemas=schemas, lax=lax, required=forced, parallel=several)
        if forced:
            param, content = "tools", None
    if content is None and calls is None:
        return None
    if (size := len(msgspec.msgpack.encode((content, calls)))) > MAX_SHAPE_BYTES:
        raise InvalidRequest(
            f"{param} has {size} bytes to enforce, and the limit is {MAX_SHAPE_BYTES}.", param
        )
    return g.StructuredOutputs(content=content, calls=calls, backend=_backend(fields), param=param)


def _name_of(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise InvalidRequest("Each of allowed_tools must have a function with a name.", "tool_choice")


def _shapes(fields: ShapeFields) -> Iterator[tuple[str, g.Constraint]]:
    wanted = fields.response_format
    if wanted and wanted.type == "text" and (wanted.json_schema or wanted.schema):
        raise InvalidRequest("response_format has a schema, and the type text.", "response_format")
    if wanted and wanted.type != "text":
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise InvalidRequest("response_format lacks its json_schema.", "response_format")
        schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        yield "response_format", _json(_ANY_OBJECT if schema is None else schema, "response_format")
    outputs = fields.structured_outputs
    for name in _UNSUPPORTED:
        if getattr(outputs, name):
            param = f"structured_outputs.{name}"
            raise InvalidRequest(f"{param} is not supported. Leave it out.", param)
    if outputs.json_object:
        yield "structured_outputs.json_object", _json(_ANY_OBJECT, "")
    for kind in ("json", "regex", "choice", "grammar"):
        for param, value in (
            (f"structured_outputs.{kind}", getattr(outputs, kind)),
            (f"guided_{kind}", getattr(fields, f"guided_{kind}")),
        ):
            if value is not None:
                yield param, _shape(kind, value, param)


def _shape(kind: str, value: Any, param: str) -> g.Constraint:
    if kind == "json":
        return _json(value, param)
    if kind == "choice":
        return g.ChoiceConstraint(tuple(dict.fromkeys(value)))
    return g.RegexConstraint(value) if kind == "regex" else g.EbnfConstraint(value)


def _json(schema: _Schema, param: str) -> g.JsonConstraint:
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequest(f"{param} is not valid JSON: {error}", param) from error
    if isinstance(schema, dict | list) and is_deeper(schema, _MAX_SCHEMA_DEPTH):
        raise InvalidRequest(f"{param} is nested more than {_MAX_SCHEMA_DEPTH} levels deep.", param)
    check_portable(schema, param)
    return g.JsonConstraint(msgspec.json.encode(schema).decode())


def _arguments(function: Json, *, exact: bool) -> str:
    if not _FUNCTION_NAME.fullmatch(function["name"]):
        raise InvalidRequest(
            f"The function {function['name']!r} needs a name of letters, digits and _.:/-", "tools"
        )
    schema: Json = _ANY_OBJECT | (function.get("parameters") or {"properties": {}})
    if schema["type"] != "object":
        raise InvalidRequest(f"The parameters of {function['name']} must be an object.", "tools")
    if not (exact or function.get("strict")):
        schema = _outline(schema)
    match {"required": []} | schema:
        case {"properties": dict(named), "required": list(required)} if (
            not schema.keys() & _COMBINING and named.keys() >= set(map(str, required))
        ):
            schema.setdefault("additionalProperties", False)  # or models invent arguments
    return msgspec.json.encode(schema).decode()


def _outline(schema: Json) -> Json:
    """Of a tool that is not strict, and so must not be what makes a request unenforceable."""
    if not isinstance(named := schema.get("properties"), dict) or schema.keys() & _COMBINING:
        return dict(_ANY_OBJECT)
    is_text = {key: isinstance(s, dict) and s.get("type") == "string" for key, s in named.items()}
    outline = {"properties": {key: {"type": "string"} if is_text[key] else {} for key in named}}
    return (
        _ANY_OBJECT
        | outline
        | {"additionalProperties": schema.get("additionalProperties", False) is not False}
    )


def _backend(fields: ShapeFields) -> g.GrammarBackend | None:
    given = fields.structured_outputs.backend, fields.guided_decoding_backend
    named = {_BACKENDS[name] for name in given if name in _BACKENDS}
    if len(named) > 1:
        param = "guided_decoding_backend"
        raise InvalidRequest(f"structured_outputs.backend and {param} differ. Keep one.", param)
    return named.pop() if named else None
