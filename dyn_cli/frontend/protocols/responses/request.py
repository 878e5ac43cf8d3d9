"""Parses the bodies of /v1/responses and /v1/responses/input_tokens."""

# ruff: noqa: RUF012  (msgspec copies mutable defaults, and ruff misses inherited structs)

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat
from dyn_cli.core.request import TopLogprobs
from dyn_cli.frontend.protocols.common.chat import FunctionTool, build_template_kwargs, check_tools
from dyn_cli.frontend.protocols.common.constraints import (
    FormatType,
    RequestedFormat,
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
from dyn_cli.frontend.protocols.responses.conversation import (
    InputItem,
    build_messages,
    list_input_items,
)
from dyn_cli.frontend.protocols.responses.tools import DeclaredTool, read_tool_choice, read_tools
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.validation import FieldNames, Json, convert_fields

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
_UNSUPPORTED: UnsupportedFields = {
    "n": (1,),
    "background": (False,),
    "context_management": ([],),
    "prompt": (),
    "moderation": (),
}
_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_INCLUDE_REASONING = "reasoning.encrypted_content"
# Apart from the first two, these only add to hosted tools and images, so they are ignored.
_KNOWN_INCLUDES = (
    *(_INCLUDE_LOGPROBS, _INCLUDE_REASONING, "message.input_image.image_url"),
    *("file_search_call.results", "web_search_call.results", "web_search_call.action.sources"),
    *("computer_call_output.output.image_url", "code_interpreter_call.outputs"),
)
_KNOWN_NESTED_FIELDS = {
    "text": ("format", "verbosity"),
    "reasoning": ("effort", "max_tokens", "summary", "generate_summary"),
    "stream_options": ("include_obfuscation", "include_usage"),
}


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


class _InputFields(Struct):
    """The fields that are read first, because they can refer to stored responses."""

    input: str | list[Json] | None = None
    previous_response_id: str | None = None


class ResponsesBody(CommonFields, kw_only=True):
    """The body of /v1/responses."""

    previous_response_id: str | None = None
    store: bool | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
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

    @property
    def has_encrypted_reasoning(self) -> bool:
        return _INCLUDE_REASONING in self.include


class ParsedRequest(NamedTuple):
    """The body of a Responses request, with what has been read from it."""

    body: ResponsesBody
    tools: list[DeclaredTool]
    chat: Chat
    is_stored: bool


_KNOWN_FIELDS = {
    *("input", *ResponsesBody.__struct_fields__, *SAMPLING_FIELDS),
    *(*OPENAI_IGNORED_FIELDS, "client_metadata"),
}


def read_input(fields: Json) -> tuple[str | None, list[InputItem]]:
    """Return the request's `previous_response_id`, and the items of its `input`."""
    given = convert_fields(fields, _InputFields)
    if given.input is None and given.previous_response_id is None:
        if "messages" in fields:
            raise InvalidRequest("messages is not a field here. Use input.", "messages")
        raise InvalidRequest("The request lacks the required field input.", "input")
    return given.previous_response_id, [] if given.input is None else list_input_items(given.input)


def parse_responses_request(
    fields: Json,
    validator: FieldValidator,
    settings: ApiSettings,
    items: Sequence[InputItem],
) -> tuple[ParsedRequest, GenerationRequest]:
    """Parse the body of /v1/responses. `items` replaces `input`, and includes any stored items."""
    parsed = parse_input_tokens_request(fields, validator, settings, items)
    body = parsed.body
    logprobs = body.top_logprobs if body.has_logprobs else None
    logprobs_name = "top_logprobs" if body.top_logprobs else "include"
    return parsed, build_generation_request(
        body,
        sources=[parsed.chat],
        sampling=read_sampling(fields, max_tokens=body.max_output_tokens, logprobs=logprobs),
        stop=body.stop,
        repeats_logprobs=True,
        thinking_budget=body.reasoning.max_tokens,
        structured_outputs=build_structured_outputs(
            body,
            _read_text_format(body.text.format),
            _select_visible_tools(body, parsed.tools),
            read_tool_choice(body.tool_choice, parsed.tools),
            parallel_calls=body.parallel_tool_calls,
            strict_level=settings.tool_strict_level,
        ),
        field_names=FieldNames(FIELD_NAMES, logprobs=logprobs_name),
        parallel_tool_calls=body.parallel_tool_calls,
    )


def parse_input_tokens_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings, items: Sequence[InputItem]
) -> ParsedRequest:
    body = _read_body(fields, validator)
    can_store = settings.response_store_size > 0
    if body.store and not can_store:
        raise InvalidRequest(
            "This server stores no responses, because its --dyn-response-store-size is 0. Remove "
            "store, and send the whole conversation as input.",
            "store",
        )
    tools = list(read_tools(body.tools, validator))
    visible_tools = _select_visible_tools(body, tools)
    check_tools(visible_tools)
    chat = Chat(
        messages=build_messages(body.instructions, items, validator),
        tools=[tool.definition for tool in visible_tools],
        template_kwargs=build_template_kwargs(
            body.chat_template_kwargs, settings, body.reasoning.effort, body.text.verbosity
        ),
    )
    return ParsedRequest(body, tools, chat, is_stored=can_store and body.store is not False)


def _read_body(fields: Json, validator: FieldValidator) -> ResponsesBody:
    if "conversation" in fields:
        raise InvalidRequest(
            "conversation is not supported. Use previous_response_id, or send the whole "
            "conversation as input.",
            "conversation",
        )
    validator.check(fields, _KNOWN_FIELDS, _UNSUPPORTED, replacements=_REPLACEMENTS)
    body = convert_fields(fields, ResponsesBody)
    for name, known in _KNOWN_NESTED_FIELDS.items():
        validator.check(fields.get(name), known, within=name)
    validator.check(dict.fromkeys(body.include, True), _KNOWN_INCLUDES, within="include")
    return body


def _select_visible_tools(body: ResponsesBody, tools: list[DeclaredTool]) -> list[FunctionTool]:
    """Return the tools that the model gets to see, which is none with `tool_choice: none`."""
    return [] if body.tool_choice == "none" else [tool.function for tool in tools]


def _read_text_format(given: Json | None) -> RequestedFormat | None:
    if given is None:
        return None
    path = "text.format"
    text_format = convert_fields(given, _TextFormat, within=path)
    if text_format.type == "json_schema" and text_format.schema is None:
        raise InvalidRequest(f"{path}, of type json_schema, needs a schema beside its type.", path)
    return read_output_format(text_format.type, text_format.schema, path)
