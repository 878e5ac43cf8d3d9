"""Builds a request's `StructuredOutputs` from its output format, its tools and its tool choice."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import (
    GRAMMAR_BACKENDS,
    ChoiceConstraint,
    Constraint,
    EbnfConstraint,
    GrammarBackend,
    JsonConstraint,
    RegexConstraint,
    StructuredOutputs,
    ToolCallConstraint,
)
from dyn_cli.frontend.protocols.common.chat import FunctionTool
from dyn_cli.frontend.validation import Json, check_integer_sizes, count_values
from dyn_cli.processing.structured_output.strictness import report_unenforced_tools

JsonSchema = Json | bool | str
"""A JSON schema, or its text."""
FormatType = Literal["text", "json_object", "json_schema"]

_Choices = Annotated[list[str], Meta(min_length=1)]
_BackendName = Literal["auto", "xgrammar", "llguidance", "guidance"]
_BACKENDS: dict[str | None, GrammarBackend] = {name: name for name in GRAMMAR_BACKENDS}
_BACKENDS["guidance"] = "llguidance"  # vLLM's name for it

_MAX_CONSTRAINT_BYTES = 2**19
_MAX_SCHEMA_DEPTH = 64
_FUNCTION_NAME = re.compile(r"[\w.:/-]+")
_ANY_OBJECT: Json = {"type": "object"}
_UNSUPPORTED_OPTIONS = (
    *("disable_any_whitespace", "disable_additional_properties"),
    *("whitespace_pattern", "structural_tag"),
)
# With any of these keywords, `properties` may not list all of an object's keys.
_KEYWORDS_THAT_ADD_KEYS = {
    *("$ref", "allOf", "anyOf", "oneOf"),
    *("patternProperties", "minProperties", "enum", "const"),
}


class _StructuredOutputsField(Struct, forbid_unknown_fields=True):
    """vLLM's `structured_outputs` request field."""

    json: JsonSchema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    backend: _BackendName | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class ConstraintFields(Struct, kw_only=True):
    """vLLM's fields for structured output, old and new, which every API accepts."""

    structured_outputs: _StructuredOutputsField | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: _BackendName | None = None


class RequestedFormat(NamedTuple):
    """A constraint on the response's text, and the client's field that asks for it."""

    path: str
    constraint: Constraint


class ToolChoice(NamedTuple):
    """Whether the model may or must call a tool. `named` means exactly one call."""

    mode: Literal["none", "auto", "required", "named"]
    names: tuple[str, ...] = ()
    """The only functions that may be called. If empty, every tool may be."""

    @property
    def forces_call(self) -> bool:
        return self.mode in ("required", "named")


def read_output_format(
    format_type: FormatType, schema: JsonSchema | None, path: str
) -> RequestedFormat | None:
    """Read OpenAI's `response_format`, or another API's equivalent. Plain text gives None."""
    if format_type == "text":
        if schema:
            raise InvalidRequest(f"{path} has a schema, so its type cannot be text.", path)
        return None
    constraint = build_json_constraint(_ANY_OBJECT if schema is None else schema, path)
    return RequestedFormat(path, constraint)


def build_json_constraint(schema: JsonSchema, path: str) -> JsonConstraint:
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequest(f"{path} is not valid JSON: {error}", path) from error
    if isinstance(schema, dict | list) and count_values(schema, _MAX_SCHEMA_DEPTH) is None:
        raise InvalidRequest(
            f"The schema in {path} is nested more than {_MAX_SCHEMA_DEPTH} levels deep.", path
        )
    check_integer_sizes(schema, path)
    return JsonConstraint(msgspec.json.encode(schema).decode())


def build_structured_outputs(
    fields: ConstraintFields,
    output_format: RequestedFormat | None,
    tools: Sequence[FunctionTool] = (),
    tool_choice: ToolChoice = ToolChoice("none"),  # noqa: B008 (it is immutable)
    *,
    parallel_calls: bool = False,
    strict_level: str = "auto",
) -> StructuredOutputs | None:
    """Return all that the request asks a grammar to enforce, or None if it needs no grammar.

    `strict_level` is `--tool-strict-level`, which applies on top of each tool's own `strict`.
    """
    allowed_tools = _select_tools(tools, tool_choice)
    output_format = _select_format(fields, output_format)
    is_optional = not (output_format or tool_choice.forces_call or tool_choice.names)
    is_strict = strict_level != "auto" or any(tool.is_strict for tool in allowed_tools)
    if is_optional and not (allowed_tools and is_strict):
        return None
    param, content, calls = "tools", None, None
    if output_format and not tool_choice.forces_call:  # a forced call leaves no room for text
        param, content = output_format.path, output_format.constraint
    try:
        if allowed_tools:
            calls = _build_call_constraint(allowed_tools, tool_choice, parallel_calls, strict_level)
        _check_size((content, calls), param)
    except InvalidRequest as error:
        if not is_optional:
            raise
        report_unenforced_tools(error)
        return None
    return StructuredOutputs(
        content=content,
        calls=calls,
        backend=_select_backend(fields),
        param=param,
        is_optional=is_optional,
    )


def _check_size(constraints: object, param: str) -> None:
    size = len(msgspec.msgpack.encode(constraints))
    if size > _MAX_CONSTRAINT_BYTES:
        raise InvalidRequest(
            f"{param} has {size} bytes to enforce, and the limit is {_MAX_CONSTRAINT_BYTES}.", param
        )


def _select_tools(tools: Sequence[FunctionTool], choice: ToolChoice) -> Sequence[FunctionTool]:
    """Return the tools that `choice` allows, after checking that the request has them."""
    if choice.mode == "required" and not tools:
        raise InvalidRequest("tool_choice asks for a call, and there are no tools.", "tool_choice")
    if not choice.names:
        return tools
    offered, wanted = {tool.name for tool in tools}, set(choice.names)
    missing = wanted - offered
    if missing:
        raise InvalidRequest(
            f"tool_choice names {min(missing)!r}, which is not in tools.", "tool_choice"
        )
    return [tool for tool in tools if tool.name in wanted]


def _select_format(fields: ConstraintFields, own: RequestedFormat | None) -> RequestedFormat | None:
    """Return the one format that the API's `own` field and vLLM's fields ask for."""
    return select_one_format([own, *_read_vllm_formats(fields)])


def select_one_format(given: Iterable[RequestedFormat | None]) -> RequestedFormat | None:
    """Return the format that a request's fields agree on, or None if none of them is set."""
    formats = list(filter(None, given))
    if not formats:
        return None
    if any(other.constraint != formats[0].constraint for other in formats):
        paths = [each.path for each in formats]
        raise InvalidRequest(
            f"{' and '.join(paths)} each ask for a different output format. Keep one.", min(paths)
        )
    return formats[0]


def _read_vllm_formats(fields: ConstraintFields) -> Iterator[RequestedFormat]:
    options = fields.structured_outputs
    if options:
        for name in _UNSUPPORTED_OPTIONS:
            if getattr(options, name):
                path = f"structured_outputs.{name}"
                raise InvalidRequest(f"{path} is not supported. Remove it from the request.", path)
        if options.json_object:
            path = "structured_outputs.json_object"
            yield RequestedFormat(path, build_json_constraint(_ANY_OBJECT, path))
    for kind in ("json", "regex", "choice", "grammar"):
        for path, value in (
            (f"structured_outputs.{kind}", getattr(options, kind, None)),
            (f"guided_{kind}", getattr(fields, f"guided_{kind}")),
        ):
            if value is not None:
                yield read_constraint(kind, value, path)


def read_constraint(kind: str, value: Any, path: str) -> RequestedFormat:
    """Read the field at `path`, which means the same as `kind` in vLLM's `structured_outputs`."""
    return RequestedFormat(path, _build_constraint(kind, value, path))


def _build_constraint(kind: str, value: Any, path: str) -> Constraint:
    if kind == "json":
        return build_json_constraint(value, path)
    if kind == "choice":
        return ChoiceConstraint(tuple(dict.fromkeys(value)))
    return RegexConstraint(value) if kind == "regex" else EbnfConstraint(value)


def _build_call_constraint(
    tools: Sequence[FunctionTool], choice: ToolChoice, parallel_calls: bool, strict_level: str
) -> ToolCallConstraint:
    are_all_strict = choice.forces_call or strict_level == "parameter"
    return ToolCallConstraint(
        schemas={
            tool.name: _build_arguments_schema(tool, strict=are_all_strict or tool.is_strict)
            for tool in tools
        },
        lax=() if are_all_strict else tuple(tool.name for tool in tools if not tool.is_strict),
        required=choice.forces_call,
        parallel=parallel_calls and choice.mode != "named",
    )


def _build_arguments_schema(tool: FunctionTool, *, strict: bool) -> str:
    if not _FUNCTION_NAME.fullmatch(tool.name):
        raise InvalidRequest(
            f"The name {tool.name!r} of {tool.path} may have only letters, digits and _.:/-",
            tool.path,
        )
    parameters = tool.parameters or {"properties": {}}
    assert isinstance(parameters, dict), "`check_tools` has checked this"
    schema = _ANY_OBJECT | parameters
    if schema["type"] != "object":
        path = tool.parameters_path
        raise InvalidRequest(f"{path} must be a schema of type object.", path)
    if not strict:
        schema = _loosen_schema(schema)
    if _lists_all_keys(schema):
        schema.setdefault("additionalProperties", False)  # or models invent arguments
    return msgspec.json.encode(schema).decode()


def _lists_all_keys(schema: Json) -> bool:
    """Return whether `properties` names every key that the schema mentions."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    return not schema.keys() & _KEYWORDS_THAT_ADD_KEYS and properties.keys() >= {
        *map(str, required)
    }


def _loosen_schema(schema: Json) -> Json:
    """Keep only the parameters' names, and which of them are strings.

    A tool that is not strict must not be the reason that a request cannot be enforced.
    """
    properties = schema.get("properties")
    if not isinstance(properties, dict) or schema.keys() & _KEYWORDS_THAT_ADD_KEYS:
        return dict(_ANY_OBJECT)
    loosened = {
        key: {"type": "string"} if isinstance(inner, dict) and inner.get("type") == "string" else {}
        for key, inner in properties.items()
    }
    allows_others = schema.get("additionalProperties", False) is not False
    return _ANY_OBJECT | {"properties": loosened, "additionalProperties": allows_others}


def _select_backend(fields: ConstraintFields) -> GrammarBackend | None:
    options = fields.structured_outputs
    given = options.backend if options else None, fields.guided_decoding_backend
    named = {_BACKENDS[name] for name in given if name in _BACKENDS}
    if len(named) > 1:
        param = "guided_decoding_backend"
        raise InvalidRequest(f"structured_outputs.backend and {param} differ. Keep one.", param)
    return named.pop() if named else None
