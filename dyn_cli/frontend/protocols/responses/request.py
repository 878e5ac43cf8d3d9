"""Parses the bodies of /v1/responses and /v1/responses/input_tokens."""

# ruff: noqa: RUF012  (msgspec copies mutable defaults, and ruff misses inherited structs)

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct, field

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat
from dyn_cli.core.request import TopLogprobs
from dyn_cli.frontend.protocols.common.chat import (
    HOSTED_TOOL_HINT,
    ChatBuilder,
    FunctionTool,
    build_template_kwargs,
    build_tool_definition,
    build_type_error,
    check_tools,
    read_content,
)
from dyn_cli.frontend.protocols.common.constraints import (
    FormatType,
    RequestedFormat,
    ToolChoice,
    build_structured_outputs,
    read_output_format,
)
from dyn_cli.frontend.protocols.common.fields import (
    OPENAI_IGNORED_FIELDS,
    FieldValidator,
    UnsupportedFields,
)
from dyn_cli.frontend.protocols.common.request import (
    SAMPLING_FIELDS,
    CommonFields,
    ThinkingBudget,
    build_generation_request,
    read_sampling,
)
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.validation import FieldNames, Json, convert_fields, drop_nulls

FIELD_NAMES = FieldNames(
    max_tokens="max_output_tokens",
    messages="input",
    prompt="input",
    reasoning_effort="reasoning.effort",
    verbosity="text.verbosity",
)

_REPLACEMENTS = {
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
    "messages": "input",
    "logprobs": "include",
}
_STATEFUL_FIELDS = ("previous_response_id", "conversation")
_UNSUPPORTED: UnsupportedFields = {
    "n": (1,),
    "store": (False,),
    "background": (False,),
    "truncation": ("disabled",),
    "context_management": ([],),
    "prompt": (),
    "moderation": (),
}
_INCLUDE_LOGPROBS = "message.output_text.logprobs"
# Apart from logprobs, these only add to hosted tools, images and encryption, so they are ignored.
_KNOWN_INCLUDES = (
    *(_INCLUDE_LOGPROBS, "reasoning.encrypted_content", "message.input_image.image_url"),
    *("file_search_call.results", "web_search_call.results", "web_search_call.action.sources"),
    *("computer_call_output.output.image_url", "code_interpreter_call.outputs"),
)
_KNOWN_NESTED_FIELDS = {
    "text": ("format", "verbosity"),
    "reasoning": ("effort", "max_tokens", "summary", "generate_summary"),
    "stream_options": ("include_obfuscation", "include_usage"),
}
_ITEM_TYPES = {
    "message": "a role of user, assistant, system or developer",
    "reasoning": "a content or a summary",
    "function_call": "a call_id and a name",
    "function_call_output": "a call_id",
}
_TEXT_PARTS = {
    **dict.fromkeys(
        ("input_text", "output_text", "reasoning_text", "summary_text", "text"), "text"
    ),
    "refusal": "refusal",
}
_FUNCTION_TYPE = {"function": "a name beside its type"}


class _TextFormat(Struct):
    """The `text.format` field."""

    type: FormatType
    schema: Json | bool | None = None


class _TextConfig(Struct):
    """The `text` field. Its `format` stays JSON, because the response repeats it."""

    format: Json | None = None
    verbosity: str | None = None


class _ReasoningConfig(Struct):
    """The `reasoning` field."""

    effort: str | None = None
    max_tokens: ThinkingBudget | None = None
    """OpenRouter's name for a thinking budget."""


class ResponsesBody(CommonFields, kw_only=True):
    """The body of /v1/responses."""

    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = field(default_factory=_TextConfig)
    reasoning: _ReasoningConfig = field(default_factory=_ReasoningConfig)
    max_output_tokens: int | None = None
    stop: str | list[str] = []
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, str] = {}
    stream: bool = False
    stream_options: Json = {}
    chat_template_kwargs: Json = {}
    max_tool_calls: int | None = None
    """Ignored, because it limits only the calls of hosted tools."""

    @property
    def has_logprobs(self) -> bool:
        return _INCLUDE_LOGPROBS in self.include or bool(self.top_logprobs)


class DeclaredFunction(NamedTuple):
    """A function in `tools`, either at the top level or inside a namespace."""

    namespace: str | None
    name: str
    tool: FunctionTool
    """The function as the model sees it, where its name is `namespace.name`."""


_KNOWN_FIELDS = {
    *(*ResponsesBody.__struct_fields__, *SAMPLING_FIELDS),
    *(*OPENAI_IGNORED_FIELDS, "client_metadata"),
}


def parse_responses_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[ResponsesBody, GenerationRequest]:
    body = _read_body(fields, validator)
    functions = list(read_functions(body.tools))
    tools = _select_visible_tools(body, functions)
    logprobs = body.top_logprobs if body.has_logprobs else None
    logprobs_name = "top_logprobs" if body.top_logprobs else "include"
    return body, build_generation_request(
        body,
        sources=[_build_chat(body, tools, settings)],
        sampling=read_sampling(fields, max_tokens=body.max_output_tokens, logprobs=logprobs),
        stop=body.stop,
        thinking_budget=body.reasoning.max_tokens,
        structured_outputs=build_structured_outputs(
            body,
            _read_text_format(body.text.format),
            tools,
            _read_tool_choice(body.tool_choice, functions),
            parallel_calls=body.parallel_tool_calls,
            strict_level=settings.tool_strict_level,
        ),
        field_names=FieldNames(FIELD_NAMES, logprobs=logprobs_name),
        parallel_tool_calls=body.parallel_tool_calls,
    )


def parse_input_tokens_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[ResponsesBody, Chat]:
    body = _read_body(fields, validator)
    tools = _select_visible_tools(body, list(read_functions(body.tools)))
    return body, _build_chat(body, tools, settings)


def read_functions(tools: list[Json]) -> Iterator[DeclaredFunction]:
    """Yield the functions in `tools`, with those of each namespace in its place."""
    for n, tool in enumerate(tools):
        match tool:
            case {"type": "namespace", "name": str(), "tools": list(members)}:
                for k, member in enumerate(members):
                    yield _read_function(member, f"tools[{n}].tools[{k}]", namespace=tool)
            case _:
                yield _read_function(tool, f"tools[{n}]", namespace=None)


def _read_body(fields: Json, validator: FieldValidator) -> ResponsesBody:
    for name in _STATEFUL_FIELDS:
        if name in fields:
            raise InvalidRequest(
                f"{name} is not supported: dyn stores no responses. Send the whole conversation "
                "as input.",
                name,
            )
    validator.check(fields, _KNOWN_FIELDS, _UNSUPPORTED, replacements=_REPLACEMENTS)
    body = convert_fields(fields, ResponsesBody)
    for name, known in _KNOWN_NESTED_FIELDS.items():
        validator.check(fields.get(name), known, within=name)
    validator.check(dict.fromkeys(body.include, True), _KNOWN_INCLUDES, within="include")
    return body


def _build_chat(body: ResponsesBody, tools: list[FunctionTool], settings: ApiSettings) -> Chat:
    builder = ChatBuilder()
    if body.instructions:
        builder.add_message("system", [body.instructions])
    if isinstance(body.input, str):
        builder.add_message("user", [body.input])
    else:
        for n, item in enumerate(body.input):
            _add_item(builder, {"type": "message"} | drop_nulls(item), f"input[{n}]")
    return Chat(
        messages=builder.finish("input"),
        tools=[tool.definition for tool in tools],
        template_kwargs=build_template_kwargs(
            body.chat_template_kwargs, settings, body.reasoning.effort, body.text.verbosity
        ),
    )


def _add_item(builder: ChatBuilder, item: Json, path: str) -> None:
    def read_texts(key: str, default: object = None) -> list[str]:
        return read_content(item.get(key, default), f"{path}.{key}", _TEXT_PARTS)

    match item:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role}:
            builder.add_message(role, read_texts("content"))
        case {"type": "reasoning"}:
            key = "content" if item.get("content") else "summary"
            builder.add_reasoning("\n".join(read_texts(key, default=[])))
        case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
            full_name = _qualify_name(item.get("namespace"), name)
            builder.add_tool_call(call_id, full_name, item.get("arguments"))
        case {"type": "function_call_output", "call_id": str(call_id)}:
            builder.add_tool_result(call_id, read_texts("output"))
        case _:
            raise build_type_error(item, path, _ITEM_TYPES)


def _read_function(given: object, path: str, namespace: Json | None) -> DeclaredFunction:
    if not (
        isinstance(given, dict)
        and given.get("type") == "function"
        and isinstance(given.get("name"), str)
    ):
        types = _FUNCTION_TYPE if namespace else _FUNCTION_TYPE | {"namespace": "a name and tools"}
        raise build_type_error(given, path, types, HOSTED_TOOL_HINT)
    description, namespace_name = given.get("description"), None
    if namespace:  # chat templates know no namespaces, so its description joins the function's
        texts = filter(None, (namespace.get("description"), description))
        description, namespace_name = "\n".join(map(str, texts)) or None, namespace["name"]
    full_name = _qualify_name(namespace_name, given["name"])
    definition = build_tool_definition(
        full_name, description, given.get("parameters"), given.get("strict")
    )
    tool = FunctionTool(full_name, definition, path, f"{path}.parameters")
    return DeclaredFunction(namespace_name, given["name"], tool)


def _qualify_name(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _select_visible_tools(
    body: ResponsesBody, functions: list[DeclaredFunction]
) -> list[FunctionTool]:
    """Return the tools that the model gets to see, which is none with `tool_choice: none`."""
    if body.tool_choice == "none":
        return []
    tools = [function.tool for function in functions]
    check_tools(tools)
    return tools


def _read_tool_choice(given: str | Json, functions: list[DeclaredFunction]) -> ToolChoice:
    match given:
        case "none" | "auto" | "required":
            return ToolChoice(given)
        case {"type": "function"}:
            return ToolChoice("named", (_resolve_function(given, "tool_choice", functions),))
        case {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": [_, *_] as tools,
        }:
            names = (
                _resolve_function(tool, f"tool_choice.tools[{n}]", functions)
                for n, tool in enumerate(tools)
            )
            return ToolChoice(mode, tuple(names))
        case dict():
            allowed = {"allowed_tools": "a mode of auto or required, and at least one tool"}
            raise build_type_error(given, "tool_choice", _FUNCTION_TYPE | allowed)
    raise InvalidRequest(
        'tool_choice must be none, auto, required, {"type": "function", "name": "..."} or '
        '{"type": "allowed_tools", "mode": "auto", "tools": [...]}.',
        "tool_choice",
    )


def _resolve_function(given: object, path: str, functions: list[DeclaredFunction]) -> str:
    """Return the model's name for a function in `tool_choice`.

    The namespace may be left out if only one function has that name.
    """
    match given:
        case {"type": "function", "name": str(name), "namespace": str(namespace)}:
            return _qualify_name(namespace, name)
        case {"type": "function", "name": str(name)}:
            matches = [function.tool.name for function in functions if function.name == name]
            return matches[0] if len(matches) == 1 else name
    raise build_type_error(given, path, _FUNCTION_TYPE)


def _read_text_format(given: Json | None) -> RequestedFormat | None:
    if given is None:
        return None
    path = "text.format"
    text_format = convert_fields(given, _TextFormat, within=path)
    if text_format.type == "json_schema" and text_format.schema is None:
        raise InvalidRequest(f"{path}, of type json_schema, needs a schema beside its type.", path)
    return read_output_format(text_format.type, text_format.schema, path)
