"""Parses the bodies of /v1/chat/completions and /v1/completions."""

# ruff: noqa: RUF012  (msgspec copies mutable defaults, and ruff misses inherited structs)

from typing import Annotated, Literal, TypeVar, cast

from msgspec import Meta, Struct

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.memo import derive
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import TokenId, TopLogprobs
from dyn_cli.frontend.protocols.common.attachments import build_omission_note, find_new_user_message
from dyn_cli.frontend.protocols.common.chat import (
    FunctionTool,
    build_template_kwargs,
    build_text_parts,
    build_tool_call,
    build_tool_definition,
    check_tools,
    read_content,
)
from dyn_cli.frontend.protocols.common.constraints import (
    FormatType,
    JsonSchema,
    RequestedFormat,
    ToolChoice,
    build_structured_outputs,
    read_constraint,
    read_output_format,
    select_one_format,
)
from dyn_cli.frontend.protocols.common.custom_tools import (
    CUSTOM_TOOL_PARAMETERS,
    describe_custom_tool,
)
from dyn_cli.frontend.protocols.common.fields import (
    OPENAI_IGNORED_FIELDS,
    FieldValidator,
    UnsupportedFields,
)
from dyn_cli.frontend.protocols.common.request import (
    SAMPLING_FIELDS,
    CommonFields,
    build_generation_request,
    read_sampling,
)
from dyn_cli.frontend.protocols.openai.aliases import resolve_aliases
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.serving.truncation import PromptTruncation
from dyn_cli.frontend.validation import (
    FieldNames,
    Json,
    check_integer_sizes,
    convert_fields,
    drop_nulls,
)

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's documented default for /v1/completions

# Both routes use this table, so it includes the fields that only the other route supports.
_UNSUPPORTED: UnsupportedFields = {
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "continue_final_message": (False,),
    **dict.fromkeys(("moderation", "audio", "prediction", "web_search_options"), ()),
}
_REPLACEMENTS = {
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "stop_sequences": "stop",
    "parameters": "fields at the top level",
    "functions": "tools",
    "function_call": "tool_choice",
}
_CONSTRAINT_KINDS = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = {"text": "text", "refusal": "refusal"}
_REBUILT_KEYS = {"role", "content", "tool_calls"}
_STRING_KEYS = {"reasoning", "reasoning_content", "tool_call_id", "refusal"}
_UNSUPPORTED_KEYS = ("function_call", "audio")


class _StreamOptions(Struct):
    """The `stream_options` field. `continuous_usage_stats` is vLLM's addition."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _JsonSchemaFormat(Struct):
    """The `json_schema` of a `response_format`, whose name and description do not matter."""

    schema: Json | bool


class _ResponseFormat(Struct):
    """The `response_format` field."""

    type: FormatType
    json_schema: _JsonSchemaFormat | None = None
    schema: Json | None = None
    """llama.cpp's way to give a schema, with the type `json_object`."""


class OpenAIBody(CommonFields, kw_only=True):
    """The fields that chat completions and completions have in common."""

    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    response_format: _ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    prompt_logprobs: TopLogprobs | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    # The rest are SGLang's and llama.cpp's fields.
    lora_path: str = ""
    json_schema: JsonSchema = ""
    regex: str = ""
    ebnf: str = ""
    grammar: str = ""

    @property
    def truncation(self) -> PromptTruncation | None:
        length = self.truncate_prompt_tokens
        return None if length is None else PromptTruncation(length, self.truncation_side)


class ChatBody(OpenAIBody, kw_only=True):
    """The body of /v1/chat/completions."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
    verbosity: str | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    # `resolve_aliases` takes the keys that dyn supports out of these two.
    thinking: Json = {}
    reasoning: Json = {}

    @property
    def num_top_logprobs(self) -> int | None:
        """The number of top logprobs for each token, or None if the client wants no logprobs."""
        return self.top_logprobs if self.logprobs else None

    @property
    def custom_tool_names(self) -> set[str]:
        """The names of the custom tools that the model sees, once `tools` has been validated."""
        tools = () if self.tool_choice == "none" else self.tools
        return {tool["custom"]["name"] for tool in tools if tool["type"] == "custom"}


class CompletionBody(OpenAIBody, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | Annotated[list[TokenId | str | list[TokenId]], Meta(min_length=1)]
    add_special_tokens: bool = True
    logprobs: TopLogprobs | bool = False
    echo: bool = False

    @property
    def num_top_logprobs(self) -> int | None:
        """The number of top logprobs for each token, or None if the client wants no logprobs."""
        return None if self.logprobs is False else int(self.logprobs)

    @property
    def is_echo_only(self) -> bool:
        """Whether the client wants only the prompt back, usually to score it."""
        return self.echo and self.max_tokens == 0 and not self.max_completion_tokens


_Body = TypeVar("_Body", ChatBody, CompletionBody)
_KNOWN_FIELDS: dict[type[OpenAIBody], set[str]] = {
    kind: {*kind.__struct_fields__, *SAMPLING_FIELDS, *OPENAI_IGNORED_FIELDS}
    for kind in (ChatBody, CompletionBody)
}
_KNOWN_NESTED_FIELDS = {
    "stream_options": (*_StreamOptions.__struct_fields__, "include_obfuscation"),
    "thinking": (),
    "reasoning": ("summary",),
}


def parse_chat_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[ChatBody, GenerationRequest]:
    body, fields, names = _read_body(fields, ChatBody, validator)
    names["prompt"] = "messages"
    body.messages = fields["messages"]  # These very objects may have been read in an earlier turn.
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    tools = _read_tools(body, validator)
    return body, build_generation_request(
        body,
        sources=[_build_chat(body, tools, settings)],
        sampling=_read_sampling(body, fields),
        stop=body.stop,
        structured_outputs=build_structured_outputs(
            body,
            _read_output_format(body),
            tools,
            _read_tool_choice(body.tool_choice),
            parallel_calls=body.parallel_tool_calls,
            strict_level=settings.tool_strict_level,
        ),
        field_names=names,
        n=body.n,
        include_stop_str_in_output=body.include_stop_str_in_output,
        parallel_tool_calls=body.parallel_tool_calls,
        truncation=body.truncation,
        adapter=body.lora_path or None,
    )


def parse_completion_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[CompletionBody, GenerationRequest]:
    body, fields, names = _read_body(fields, CompletionBody, validator)
    sampling = _read_sampling(body, fields)
    names["top_logprobs"] = "logprobs"
    if body.echo:
        if body.truncation:
            raise InvalidRequest(
                "truncate_prompt_tokens cannot be combined with echo. Remove one of them.",
                "truncate_prompt_tokens",
            )
        if body.prompt_logprobs not in (None, body.num_top_logprobs):
            raise InvalidRequest(
                "With echo, logprobs covers the prompt too. Remove prompt_logprobs.",
                "prompt_logprobs",
            )
        sampling["prompt_logprobs"], names["prompt_logprobs"] = body.num_top_logprobs, "echo"
    if body.is_echo_only:
        sampling["max_tokens"] = 1  # engines cannot generate nothing, so the writer drops a token
    return body, build_generation_request(
        body,
        sources=_read_prompts(body),
        sampling=sampling,
        stop=body.stop,
        structured_outputs=build_structured_outputs(body, _read_output_format(body)),
        field_names=names,
        n=body.n,
        include_stop_str_in_output=body.include_stop_str_in_output,
        default_max_tokens=_DEFAULT_COMPLETION_TOKENS,
        truncation=body.truncation,
        adapter=body.lora_path or None,
    )


def parse_tokenize_request(
    fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[OpenAIBody, Chat | Text]:
    """Parse the body of /tokenize, which is a chat completion's or has one text prompt."""
    if "truncate_prompt_tokens" in fields:
        raise InvalidRequest(
            "/tokenize returns every token. Remove truncate_prompt_tokens.",
            "truncate_prompt_tokens",
        )
    if "messages" in fields:
        chat_body, _, _ = _read_body(fields, ChatBody, validator)
        return chat_body, _build_chat(chat_body, _read_tools(chat_body, validator), settings)
    if not isinstance(fields.get("prompt"), str):
        raise InvalidRequest("Send either prompt, as a string, or messages.", "prompt")
    body, _, _ = _read_body(fields, CompletionBody, validator)
    return body, Text(fields["prompt"], body.add_special_tokens)


def _read_body(
    fields: Json, kind: type[_Body], validator: FieldValidator
) -> tuple[_Body, Json, FieldNames]:
    """Return the body, its fields under dyn's names, and the client's names for them."""
    fields, names = resolve_aliases(fields, _KNOWN_FIELDS[kind])
    validator.check(fields, _KNOWN_FIELDS[kind], _UNSUPPORTED, replacements=_REPLACEMENTS)
    for name, known in _KNOWN_NESTED_FIELDS.items():
        validator.check(fields.get(name), known, within=name)
    body = convert_fields(fields, kind, names)
    if body.max_completion_tokens:
        names["max_tokens"] = "max_completion_tokens"
    return body, fields, names


def _read_sampling(body: ChatBody | CompletionBody, fields: Json) -> Json:
    if body.stream and body.prompt_logprobs is not None:
        raise InvalidRequest("prompt_logprobs cannot be streamed.", "prompt_logprobs")
    return read_sampling(
        fields,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.num_top_logprobs,
        prompt_logprobs=body.prompt_logprobs,
    )


def _read_output_format(body: OpenAIBody) -> RequestedFormat | None:
    """Read `response_format`, and SGLang's and llama.cpp's fields for the same purpose."""
    formats = [_read_response_format(body.response_format)]
    for name, kind in _CONSTRAINT_KINDS.items():
        value = getattr(body, name)
        if value != "":
            formats.append(read_constraint(kind, value, name))
    return select_one_format(formats)


def _read_response_format(given: _ResponseFormat | None) -> RequestedFormat | None:
    if given is None:
        return None
    if given.type == "json_schema" and given.json_schema is None:
        raise InvalidRequest(
            'response_format lacks its json_schema. Add "json_schema": {"schema": {...}} to it.',
            "response_format",
        )
    schema = given.json_schema.schema if given.json_schema else given.schema
    return read_output_format(given.type, schema, "response_format")


def _read_prompts(body: CompletionBody) -> list[Text | Prompt]:
    """Read `prompt`: a text, a list of token ids, or a list of texts and lists of token ids."""
    items = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    num_token_ids = sum(isinstance(item, int) for item in items)
    if not num_token_ids:
        return [
            Prompt(item) if isinstance(item, list) else Text(str(item), body.add_special_tokens)
            for item in items
        ]
    if num_token_ids < len(items):
        raise InvalidRequest("prompt mixes token ids with whole prompts.", "prompt")
    return [Prompt(cast(list[int], items))]


def _build_chat(body: ChatBody, tools: list[FunctionTool], settings: ApiSettings) -> Chat:
    if body.chat_template is not None and not settings.trust_request_chat_template:
        raise InvalidRequest(
            "chat_template is not supported, unless the server is started with "
            "--trust-request-chat-template.",
            "chat_template",
        )
    continues = body.continue_final_message
    if continues and body.add_generation_prompt:
        raise InvalidRequest(
            "continue_final_message and add_generation_prompt cannot both be true.",
            "continue_final_message",
        )
    if continues and body.messages[-1].get("tool_calls"):
        raise InvalidRequest(
            "continue_final_message cannot continue a message that has tool calls.",
            "continue_final_message",
        )
    roles = [given.get("role") for given in body.messages]
    new_message = find_new_user_message(roles[:-1] if continues else roles)
    return Chat(
        messages=[
            _read_message(given, n, in_history=False)
            if n == new_message
            else derive("chat", _read_message, given, n)
            for n, given in enumerate(body.messages)
        ],
        tools=[tool.definition for tool in tools],
        add_generation_prompt=body.add_generation_prompt is not False and not continues,
        continue_final_message=continues,
        add_special_tokens=body.add_special_tokens,
        template_kwargs=build_template_kwargs(
            body.chat_template_kwargs, settings, body.reasoning_effort, body.verbosity
        ),
        template=body.chat_template,
    )


def _read_message(given: Json, index: int, *, in_history: bool = True) -> Json:
    """Return a message as `Chat` promises it. Unknown keys are kept, for templates to use."""
    path = f"messages[{index}]"
    message = drop_nulls(given) if None in given.values() else dict(given)
    role = message.get("role")
    if role == "assistant" and message.pop("audio", None):  # the id of a spoken reply
        message.setdefault("content", build_omission_note("audio"))
    if role not in _ROLES:
        raise InvalidRequest(f"{path}.role must be one of {', '.join(_ROLES)}.", f"{path}.role")
    for key in message:
        if key not in _REBUILT_KEYS and not (key in _STRING_KEYS and type(message[key]) is str):
            _check_other_key(key, message[key], path)

    default = message.get("refusal", "") if role == "assistant" else None
    content = message.setdefault("content", default)
    if not isinstance(content, str):
        texts = read_content(content, f"{path}.content", _TEXT_PARTS, in_history=in_history)
        message["content"] = build_text_parts(texts)
    reasoning = message.pop("reasoning", None)
    if reasoning:
        message["reasoning_content"] = message.get("reasoning_content") or reasoning
    calls = message.pop("tool_calls", None)
    if calls:
        if role != "assistant" or not isinstance(calls, list):
            raise InvalidRequest(
                f"{path}.tool_calls must be a list, in a message whose role is assistant.", path
            )
        message["tool_calls"] = [_read_tool_call(call, n, path) for n, call in enumerate(calls)]
    return message


def _check_other_key(key: str, value: object, message_path: str) -> None:
    path = f"{message_path}.{key}"
    if key in _UNSUPPORTED_KEYS:
        raise InvalidRequest(f"{path} is not supported.", path)
    if key in _STRING_KEYS:
        raise InvalidRequest(f"{path} must be a string.", path)
    check_integer_sizes(value, path)


def _read_tool_call(call: object, index: int, message_path: str) -> Json:
    if isinstance(call, dict):
        call_id, function = str(call.get("id") or f"call_{index}"), call.get("function")
        # A history has hundreds of these, and `match` would take three times as long.
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            return build_tool_call(call_id, function["name"], function.get("arguments"))
        match call.get("custom"):
            case {"name": str(name), "input": str(text)}:
                return build_tool_call(call_id, name, {"input": text})
    path = f"{message_path}.tool_calls[{index}]"
    raise InvalidRequest(f"{path} must have a function with a name.", path)


def _read_tools(body: ChatBody, validator: FieldValidator) -> list[FunctionTool]:
    """Return the tools that the model gets to see, which is none with `tool_choice: none`."""
    if body.tool_choice == "none":
        return []
    tools = [_read_tool(tool, f"tools[{n}]", validator) for n, tool in enumerate(body.tools)]
    check_tools(tools)
    return tools


def _read_tool(tool: Json, path: str, validator: FieldValidator) -> FunctionTool:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return FunctionTool(name, tool, path, f"{path}.function.parameters")
        case {"type": "custom", "custom": {"name": str(name), **custom}}:
            description = describe_custom_tool(custom, f"{path}.custom", validator)
            definition = build_tool_definition(name, description, CUSTOM_TOOL_PARAMETERS, None)
            return FunctionTool(name, definition, path, f"{path}.custom")
    syntax = '{"type": "function", "function": {"name": "..."}}'
    raise InvalidRequest(f"{path} must look like {syntax}.", path)


def _read_tool_choice(given: str | Json) -> ToolChoice:
    match given:
        case "none" | "auto" | "required":
            return ToolChoice(given)
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "custom",
            "custom": {"name": str(name)},
        }:
            return ToolChoice("named", (name,))
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed},
        }:
            return ToolChoice(mode, tuple(map(_read_allowed_tool, allowed, range(len(allowed)))))
    raise InvalidRequest(
        "tool_choice must be none, auto, required, allowed_tools, or "
        '{"type": "function", "function": {"name": "..."}}.',
        "tool_choice",
    )


def _read_allowed_tool(tool: object, index: int) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    path = f"tool_choice.allowed_tools.tools[{index}]"
    raise InvalidRequest(f"{path} must have a function with a name.", path)
