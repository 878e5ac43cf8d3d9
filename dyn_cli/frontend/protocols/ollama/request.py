"""Parses the bodies of /api/chat, /api/generate and /api/embed."""

# ruff: noqa: RUF012  (msgspec copies mutable defaults, and ruff misses inherited structs)

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat, Text
from dyn_cli.core.request import TopLogprobs
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.chat import ChatBuilder, FunctionTool, build_template_kwargs
from dyn_cli.frontend.protocols.common.constraints import (
    RequestedFormat,
    ToolChoice,
    build_structured_outputs,
    read_output_format,
)
from dyn_cli.frontend.protocols.common.fields import FieldValidator, UnsupportedFields
from dyn_cli.frontend.protocols.common.request import CommonFields, build_generation_request
from dyn_cli.frontend.protocols.ollama.conversation import (
    OllamaMessage,
    read_images,
    read_messages,
    read_tools,
)
from dyn_cli.frontend.protocols.ollama.options import OPTION_NAMES, check_keep_alive, read_options
from dyn_cli.frontend.serving.pooling import PoolingInput, PoolingRequest
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.validation import FieldNames, Json, convert_fields

_UNSUPPORTED: UnsupportedFields = {
    "context": ([],),
    "tools": ([],),
    "tool_choice": ("auto",),
    **dict.fromkeys(("suffix", "template"), ("",)),
    **dict.fromkeys(("truncate", "shift", "_debug_render_only"), (False,)),
    **dict.fromkeys(("width", "height", "steps"), (0,)),
}
_REPLACEMENTS = {
    **{name: f"options.{option}" for name, option in OPTION_NAMES.items()},
    **{option: f"options.{option}" for option in OPTION_NAMES.values()},
    "context": "/api/chat, with the earlier messages",
    "template": "raw with a finished prompt, or start dyn with --chat-template",
    "response_format": "format",
    # Without these, a request with another route's input would only load the model.
    "prompt": "/api/generate, or this route's own field for its input",
    "messages": "/api/chat",
}


class OllamaBody(CommonFields, kw_only=True):
    """The fields that /api/chat and /api/generate have in common."""

    stream: bool = True
    format: str | Json = ""
    options: Json = {}
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


class OllamaChatBody(OllamaBody, kw_only=True):
    """The body of /api/chat."""

    messages: list[OllamaMessage] = []
    tools: list[Json] = []


class OllamaGenerateBody(OllamaBody, kw_only=True):
    """The body of /api/generate."""

    prompt: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False


class OllamaEmbedBody(Struct, kw_only=True):
    """The body of /api/embed."""

    model: str | None = None
    input: str | list[str] = []
    truncate: bool = True
    dimensions: Annotated[int, Meta(ge=0)] = 0
    options: Json = {}
    keep_alive: float | str | None = None


_Body = TypeVar("_Body", OllamaChatBody, OllamaGenerateBody, OllamaEmbedBody)


def parse_chat_request(
    model: ServedModel, fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[OllamaBody, GenerationRequest | None]:
    """Parse /api/chat. A body without messages only loads the model, and gives no request."""
    body = _read_body(fields, OllamaChatBody, validator)
    check_keep_alive(body.keep_alive, validator, has_input=bool(body.messages))
    for n, message in enumerate(fields.get("messages", ())):
        validator.check(message, OllamaMessage.__struct_fields__, within=f"messages[{n}]")
    if not body.messages:
        read_options(body.options, model, validator)
        return body, None
    tools, last = read_tools(body.tools), body.messages[-1]
    continues = last.role == "assistant" and not last.tool_calls
    chat = Chat(
        messages=read_messages(body.messages),
        tools=[tool.definition for tool in tools],
        add_generation_prompt=not continues,
        continue_final_message=continues,
        template_kwargs=_read_thinking(body, model, settings),
    )
    return body, _build_request(body, chat, tools, model, validator, settings)


def parse_generate_request(
    model: ServedModel, fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[OllamaBody, GenerationRequest | None]:
    """Parse /api/generate. A body without a prompt only loads the model, and gives no request."""
    body = _read_body(fields, OllamaGenerateBody, validator)
    has_input = bool(body.prompt or body.images)
    check_keep_alive(body.keep_alive, validator, has_input=has_input)
    if not has_input:
        read_options(body.options, model, validator)
        return body, None
    chat_fields = [name for name in ("system", "images", "think") if getattr(body, name)]
    if body.raw and chat_fields:
        raise InvalidRequest(
            f"{chat_fields[0]} needs the chat template, which raw turns off. Remove one of them.",
            chat_fields[0],
        )
    source: Chat | Text = Text(body.prompt)
    if chat_fields or (model.card.chat_templates and not body.raw):
        builder = ChatBuilder()
        if body.system:
            builder.add_message("system", [body.system])
        builder.add_message("user", [*read_images(body.images, "images"), body.prompt])
        template_kwargs = _read_thinking(body, model, settings)
        source = Chat(messages=builder.finish("prompt"), template_kwargs=template_kwargs)
    return body, _build_request(body, source, [], model, validator, settings)


def parse_embed_request(
    model: ServedModel, fields: Json, validator: FieldValidator, settings: ApiSettings
) -> tuple[OllamaEmbedBody, PoolingRequest]:
    body = _read_body(fields, OllamaEmbedBody, validator)
    check_keep_alive(body.keep_alive, validator, has_input=bool(body.input))
    read_options(body.options, model, validator)  # Clients send their sampling options here too.
    if isinstance(body.input, str):
        inputs = [PoolingInput(body.input, "input")] if body.input else []
    else:
        inputs = [PoolingInput(text, f"input[{n}]") for n, text in enumerate(body.input)]
    max_tokens = -1 if body.truncate else None
    return body, PoolingRequest(model=body.model, inputs=inputs, max_tokens=max_tokens)


def _read_body(fields: Json, kind: type[_Body], validator: FieldValidator) -> _Body:
    validator.check(fields, kind.__struct_fields__, _UNSUPPORTED, replacements=_REPLACEMENTS)
    return convert_fields(fields, kind)


def _read_thinking(body: OllamaBody, model: ServedModel, settings: ApiSettings) -> Json:
    """Return the chat template's variables for `think`."""
    if body.think is None:
        return {}
    if body.think and not model.card.reasoning_parser:
        # Clients look for Ollama's own words here, and then try again without `think`.
        raise InvalidRequest(
            f"{model.card.name} does not support thinking. Remove think, or start dyn with "
            "--reasoning-parser.",
            "think",
        )
    switches = dict.fromkeys(("enable_thinking", "thinking"), bool(body.think))
    effort = body.think if isinstance(body.think, str) else None
    return switches | build_template_kwargs({}, settings, effort)


def _read_format(given: str | Json) -> RequestedFormat | None:
    if isinstance(given, dict):
        return read_output_format("json_schema", given, "format")
    if given not in ("", "json"):
        raise InvalidRequest('format must be "json", or a JSON schema as an object.', "format")
    return read_output_format("json_object" if given else "text", None, "format")


def _build_request(
    body: OllamaBody,
    source: Chat | Text,
    tools: Sequence[FunctionTool],
    model: ServedModel,
    validator: FieldValidator,
    settings: ApiSettings,
) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.think is False:  # some models think whatever their template is told
        body.include_reasoning = False
    logprobs = body.top_logprobs if body.logprobs else None
    options = read_options(body.options, model, validator, logprobs)
    names = FieldNames({name: f"options.{option}" for name, option in OPTION_NAMES.items()})
    if isinstance(body, OllamaChatBody):
        names["prompt"] = "messages"
    return build_generation_request(
        body,
        sources=[source],
        sampling=options.sampling,
        stop=options.stop,
        structured_outputs=build_structured_outputs(
            body,
            _read_format(body.format),
            tools,
            ToolChoice("auto"),
            parallel_calls=True,
            strict_level=settings.tool_strict_level,
        ),
        field_names=names,
        clamp_max_tokens=True,
    )
