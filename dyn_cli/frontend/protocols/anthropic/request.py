"""Parses the bodies of /v1/messages and /v1/messages/count_tokens."""

# ruff: noqa: RUF012  (msgspec copies mutable defaults, and ruff misses inherited structs)

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat
from dyn_cli.frontend.protocols.anthropic.conversation import (
    InputMessage,
    ends_with_tool_result,
    read_conversation,
)
from dyn_cli.frontend.protocols.anthropic.tools import read_tools
from dyn_cli.frontend.protocols.common.chat import FunctionTool, build_template_kwargs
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
from dyn_cli.frontend.validation import FieldNames, Json, convert_fields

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
_UNSUPPORTED: UnsupportedFields = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "mcp_servers": ([],),
    "fallbacks": ([], "default"),  # by default, a model that has no fallbacks runs alone
    "resumption": ({"type": "disabled"},),
    "billing_policy": ({"type": "billing_policy"}, {"type": "billing_policy", "bill_to": "self"}),
    **dict.fromkeys(
        ("container", "thread", "compaction", "fallback_credit_token", "server_timeout_minutes"), ()
    ),
}
_IGNORED = {"metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics"}


class _ThinkingConfig(Struct):
    """The `thinking` field."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "updates", "titles", "highlights", "omitted"] | None = None
    """dyn cannot shorten the thinking, so every value but `omitted` shows all of it."""
    budget_tokens: ThinkingBudget | None = None
    block_binding: Json | None = None
    """Has no effect, because dyn's thinking blocks are valid in any conversation."""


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


class _ContextManagement(Struct):
    """The `context_management` field."""

    edits: list[Json] | None = None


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
    context_management: _ContextManagement = field(default_factory=_ContextManagement)
    chat_template_kwargs: Json = {}


_KNOWN_FIELDS = {*MessagesBody.__struct_fields__, *SAMPLING_FIELDS, *_IGNORED}
_KNOWN_NESTED_FIELDS = {
    "thinking": _ThinkingConfig.__struct_fields__,
    "tool_choice": _ToolChoiceField.__struct_fields__,
    "output_config": _OutputConfig.__struct_fields__,
    "context_management": _ContextManagement.__struct_fields__,
}


def parse_messages_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[MessagesBody, GenerationRequest]:
    body = _read_body(fields, validator)
    chat, tools = _build_chat(body, validator, settings)
    parallel_calls = not body.tool_choice.disable_parallel_tool_use
    return body, build_generation_request(
        body,
        sources=[chat],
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
    chat, _ = _build_chat(body, validator, settings)
    return body, chat


def _read_body(fields: Json, validator: FieldValidator) -> MessagesBody:
    validator.check(fields, _KNOWN_FIELDS, _UNSUPPORTED, replacements=_REPLACEMENTS)
    body = convert_fields(fields, MessagesBody)
    for name, known in _KNOWN_NESTED_FIELDS.items():
        validator.check(fields.get(name), known, {"task_budget": ()}, within=name)
    for n, edit in enumerate(body.context_management.edits or ()):
        _check_context_edit(edit, f"context_management.edits[{n}]")
    return body


def _check_context_edit(edit: Json, path: str) -> None:
    """Reject every edit but the one that changes nothing, which Claude Code sends."""
    match edit:
        case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:
            return
    raise InvalidRequest(
        f"{path}, of type {edit.get('type')!r}, is not supported: dyn does not edit a "
        "conversation. Remove it, and shorten the messages in the client instead.",
        path,
    )


def _build_chat(
    body: MessagesBody, validator: FieldValidator, settings: ApiSettings
) -> tuple[Chat, list[FunctionTool]]:
    """Return the conversation, and the tools that the model may call at its end."""
    choice = _read_tool_choice(body.tool_choice)
    tools = read_tools(body.tools, choice, validator)
    messages = read_conversation(body.system, body.messages, tools, validator)
    if choice.mode == "none":
        tools.reset()  # the conversation may have added some
    for name in choice.names:
        tools.require(name)
    continues = messages[-1]["role"] == "assistant"  # Anthropic calls this prefilling
    if continues and messages[-1].get("tool_calls"):
        path = f"messages[{len(body.messages) - 1}]"
        raise InvalidRequest(
            f"{path} cannot be continued, because it has a tool_use block. Follow it with a user "
            "message that has the tool_result.",
            path,
        )
    chat = Chat(
        messages=messages,
        tools=tools.listed_definitions,
        deferred_tools=tools.deferred_definitions,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        template_kwargs=build_template_kwargs(
            _read_thinking(body) | body.chat_template_kwargs, settings, _find_effort(body)
        ),
    )
    return chat, tools.available


def _read_thinking(body: MessagesBody) -> Json:
    """Return the template variables that the `thinking` field sets."""
    if body.thinking is None:
        return {}
    if body.thinking.type == "between_tools":
        return {"enable_thinking": ends_with_tool_result(body.messages)}
    return {"enable_thinking": body.thinking.type != "disabled"}


def _find_effort(body: MessagesBody) -> str | None:
    """Return the effort of the latest system message that sets one, or else the request's."""
    efforts = (m.output_config.effort for m in reversed(body.messages) if m.output_config)
    return next(filter(None, efforts), body.output_config.effort)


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
