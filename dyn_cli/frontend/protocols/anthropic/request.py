"""Parses the bodies of /v1/messages and /v1/messages/count_tokens."""

# ruff: noqa: RUF012  (msgspec copies mutable defaults, and ruff misses inherited structs)

import json
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat
from dyn_cli.frontend.protocols.anthropic.conversation import InputMessage, read_conversation
from dyn_cli.frontend.protocols.common.chat import (
    HOSTED_TOOL_HINT,
    FunctionTool,
    build_template_kwargs,
    build_tool_definition,
    build_type_error,
    check_tools,
)
from dyn_cli.frontend.protocols.common.constraints import (
    RequestedFormat,
    ToolChoice,
    build_structured_outputs,
    read_output_format,
)
from dyn_cli.frontend.protocols.common.fields import FieldValidator, UnsupportedFields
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
    stop="stop_sequences",
    prompt="messages",
    thinking_token_budget="thinking.budget_tokens",
    continue_final_message="messages",
    reasoning_effort="output_config.effort",
)

_REPLACEMENTS = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "max_completion_tokens": "max_tokens",
}
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_UNSUPPORTED: UnsupportedFields = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "container": (),
    "mcp_servers": ([],),
    "context_management": ({}, {"edits": []}, _KEEP_ALL_THINKING),
}
_UNSUPPORTED_IN_TOOLS: UnsupportedFields = {"allowed_callers": (["direct"],)}
_IGNORED = {"metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics"}
_KNOWN_TOOL_FIELDS = {
    *("type", "name", "description", "input_schema", "input_examples", "strict"),
    *("cache_control", "defer_loading", "eager_input_streaming"),  # these three are ignored
}


class _ThinkingConfig(Struct):
    """The `thinking` field."""

    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] | None = None
    budget_tokens: ThinkingBudget | None = None


class _ToolChoiceField(Struct):
    """The `tool_choice` field."""

    type: Literal["auto", "any", "tool", "none"] | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _SchemaFormat(Struct):
    """The `output_config.format` field, or its older name `output_format`."""

    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    """The `output_config` field."""

    effort: str | None = None
    format: _SchemaFormat | None = None


class MessagesBody(CommonFields, kw_only=True):
    """The body of /v1/messages."""

    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[Json] = []
    max_tokens: int | None = None
    stream: bool = False
    stop_sequences: list[str] = []
    tools: list[Json] = []
    tool_choice: _ToolChoiceField = field(default_factory=_ToolChoiceField)
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _SchemaFormat | None = None
    chat_template_kwargs: Json = {}


_KNOWN_FIELDS = {*MessagesBody.__struct_fields__, *SAMPLING_FIELDS, *_IGNORED}
_KNOWN_NESTED_FIELDS = {
    "thinking": _ThinkingConfig.__struct_fields__,
    "tool_choice": _ToolChoiceField.__struct_fields__,
    "output_config": _OutputConfig.__struct_fields__,
}


def parse_messages_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[MessagesBody, GenerationRequest]:
    body = _read_body(fields, validator)
    tools = _read_tools(body)
    parallel_calls = not body.tool_choice.disable_parallel_tool_use
    return body, build_generation_request(
        body,
        sources=[_build_chat(body, tools, settings)],
        sampling=read_sampling(fields, max_tokens=body.max_tokens),
        stop=body.stop_sequences,
        structured_outputs=build_structured_outputs(
            body,
            _read_format(body),
            tools,
            _read_tool_choice(body.tool_choice),
            parallel_calls=parallel_calls,
            strict_level=settings.tool_strict_level,
        ),
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        field_names=FIELD_NAMES,
        parallel_tool_calls=parallel_calls,
        # Anthropic requires max_tokens, so clients send a large one whatever their prompt's length.
        clamp_max_tokens=True,
    )


def parse_count_tokens_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[MessagesBody, Chat]:
    body = _read_body(fields, validator)
    return body, _build_chat(body, _read_tools(body), settings)


def _read_body(fields: Json, validator: FieldValidator) -> MessagesBody:
    validator.check(fields, _KNOWN_FIELDS, _UNSUPPORTED, replacements=_REPLACEMENTS)
    body = convert_fields(fields, MessagesBody)
    for name, known in _KNOWN_NESTED_FIELDS.items():
        validator.check(fields.get(name), known, {"task_budget": ()}, within=name)
    for n, tool in enumerate(body.tools):
        if "input_schema" in tool:  # `_read_tool` has a better error for any other tool
            validator.check(tool, _KNOWN_TOOL_FIELDS, _UNSUPPORTED_IN_TOOLS, within=f"tools[{n}]")
    return body


def _build_chat(body: MessagesBody, tools: list[FunctionTool], settings: ApiSettings) -> Chat:
    messages = read_conversation(body.system, body.messages)
    continues = messages[-1]["role"] == "assistant"  # Anthropic calls this prefilling
    if continues and messages[-1].get("tool_calls"):
        path = f"messages[{len(body.messages) - 1}]"
        raise InvalidRequest(
            f"{path} cannot be continued, because it has a tool_use block. Follow it with a user "
            "message that has the tool_result.",
            path,
        )
    thinking = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    return Chat(
        messages=messages,
        tools=[tool.definition for tool in tools],
        add_generation_prompt=not continues,
        continue_final_message=continues,
        template_kwargs=build_template_kwargs(
            thinking | body.chat_template_kwargs, settings, body.output_config.effort
        ),
    )


def _read_tools(body: MessagesBody) -> list[FunctionTool]:
    """Return the tools that the model gets to see, which is none with a `tool_choice` of none."""
    tools = [_read_tool(tool, f"tools[{n}]") for n, tool in enumerate(body.tools)]
    if body.tool_choice.type == "none":
        return []
    check_tools(tools)
    return tools


def _read_tool(given: Json, path: str) -> FunctionTool:
    tool = {"type": "custom"} | drop_nulls(given)
    match tool:
        case {"type": "custom", "name": str(name), "input_schema": dict(schema)}:
            description, examples = tool.get("description"), tool.get("input_examples")
            if examples:
                listed = json.dumps(examples, ensure_ascii=False)
                description = f"{description or ''}\nExamples of its input: {listed}".lstrip()
            definition = build_tool_definition(name, description, schema, tool.get("strict"))
            return FunctionTool(name, definition, path, f"{path}.input_schema")
    raise build_type_error(tool, path, {"custom": "a name and an input_schema"}, HOSTED_TOOL_HINT)


def _read_tool_choice(given: _ToolChoiceField) -> ToolChoice:
    if given.type == "any":
        return ToolChoice("required")
    if given.type != "tool":
        return ToolChoice(given.type or "auto")
    if given.name is None:
        raise InvalidRequest("A tool_choice of type tool needs a name.", "tool_choice")
    return ToolChoice("named", (given.name,))


def _read_format(body: MessagesBody) -> RequestedFormat | None:
    given = body.output_config.format or body.output_format
    if given is None:
        return None
    path = "output_config.format" if body.output_config.format else "output_format"
    return read_output_format(given.type, given.schema, path)
