"""From the bodies of OpenAI requests to the internal request."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import Decoding, Sampling, TokenId, TopLogprobs
from dyn_cli.frontend.protocols.common.fields import (
    FieldValidator,
    Json,
    Lacking,
    convert,
    without_nulls,
)
from dyn_cli.frontend.protocols.openai.conversation import check_portable, read_messages, read_tools
from dyn_cli.frontend.protocols.openai.structured import (
    ShapeFields,
    ToolChoice,
    read_tool_choice,
    structured_outputs,
)
from dyn_cli.frontend.serving.request import GenerationRequest, Pin

_COMPLETION_MAX_TOKENS = 16  # OpenAI's documented default for /v1/completions

LACKING: Lacking = {
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "return_token_strs": (False,),
    "include_reasoning": (True,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "continue_final_message": (False,),
    "spaces_between_special_tokens": (True,),
    "return_tokens_as_token_ids": (False,),
    **dict.fromkeys(
        """guided_whitespace_pattern moderation
        structural_tag allowed_token_ids truncate_prompt_tokens chat_template documents audio
        prediction web_search_options prompt_embeds logits_processors kv_transfer_params
        mm_processor_kwargs vllm_xargs thinking_token_budget repetition_detection""".split(),  # noqa: SIM905
        (),
    ),
}
# Labels and hints that by their definition do not change the answer.
INERT = {
    *("user", "metadata", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
_OF_OTHER_ROUTES = {
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "stop_sequences": "stop",
    "parameters": "fields at the top level",
}
_SAMPLING = frozenset(Sampling.__struct_fields__) - {"logprobs"}  # each route has its own way
_SHAPES = frozenset(ShapeFields.__struct_fields__)
EXTRAS = _SAMPLING - {"max_tokens", "prompt_logprobs"} | _SHAPES - {"response_format"}
EXTRAS |= {"stop_in_reasoning", "skip_special_tokens", "cache_salt", "dyn", "chat_template_kwargs"}
"""What the other dialects take too, under the same names."""


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Pinned(Struct):
    dyn: Pin


class Body(Struct, kw_only=True):
    """The fields that both routes have, apart from sampling."""

    model: str | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    stop_in_reasoning: bool | None = None
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    prompt_logprobs: TopLogprobs | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None
    dyn: dict[str, Any] = {}


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: str | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def shape(self, fields: ShapeFields, settings: ApiSettings) -> StructuredOutputs | None:
        """Call `chat` first, which checks the tools."""
        tools = [] if self.tool_choice == "none" else self.tools
        choice = read_tool_choice(self.tool_choice, tools)
        return structured_outputs(
            fields,
            tools,
            choice,
            parallel=self.parallel_tool_calls,
            strict_level=settings.tool_strict_level,
        )

    def chat(self, settings: ApiSettings) -> Chat:
        if self.chat_template is not None and not settings.trust_request_chat_template:
            raise InvalidRequest(
                "chat_template is not supported, unless the server is started with "
                "--trust-request-chat-template.",
                "chat_template",
            )
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        if self.continue_final_message and self.messages[-1].get("tool_calls"):
            raise InvalidRequest(
                "A message with tool calls cannot be continued.", "continue_final_message"
            )
        for name in self.chat_template_kwargs.keys() & {
            "messages",
            "tools",
            "add_generation_prompt",
        }:
            raise InvalidRequest(
                f"Send {name} as a field of the request, and not in chat_template_kwargs.",
                "chat_template_kwargs",
            )
        hints: dict[str, object] = {"verbosity": self.verbosity} if self.verbosity else {}
        if level := self.reasoning_effort:  # templates know one switch or the other
            level = (settings.reasoning_effort_map or {}).get(level, level)
            hints |= {"reasoning_effort": level, "enable_thinking": level != "none"}
        for name in ("messages", "tools", "chat_template_kwargs"):
            check_portable(getattr(self, name), name)
        return Chat(
            messages=read_messages(self.messages),
            tools=[] if self.tool_choice == "none" else read_tools(self.tools),
            add_generation_prompt=(
                self.add_generation_prompt is not False and not self.continue_final_message
            ),
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            template_kwargs=hints | self.chat_template_kwargs,
            template=self.chat_template,
        )


class TextBody(Body, kw_only=True):
    prompt: str | Annotated[list[TokenId | str | list[TokenId]], Meta(min_length=1)]
    add_special_tokens: bool = True
    logprobs: TopLogprobs | bool = False
    echo: bool = False
    max_tokens: int | None = None

    @property
    def only_scores(self) -> bool:
        """Engines cannot generate nothing, so they generate one token, which is dropped."""
        return self.echo and self.max_tokens == 0 and not self.max_completion_tokens

    def alternatives(self) -> int | None:
        return None if self.logprobs is False else int(self.logprobs)

    def shape(self, fields: ShapeFields, settings: ApiSettings) -> StructuredOutputs | None:
        return structured_outputs(fields, [], ToolChoice("none"), parallel=False)

    def sources(self) -> list[Text | Prompt]:
        items = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if token_ids := [item for item in items if isinstance(item, int)]:
            if len(token_ids) < len(items):
                raise InvalidRequest("prompt mixes token ids with whole prompts.", "prompt")
            return [Prompt(token_ids)]
        return [
            Prompt(item) if isinstance(item, list) else Text(str(item), self.add_special_tokens)
            for item in items
        ]


AnyBody = TypeVar("AnyBody", bound=ChatBody | TextBody)
_KNOWN: dict[type[Body], set[str]] = {
    kind: {*kind.__struct_fields__, *_SAMPLING, *_SHAPES, *INERT} for kind in (ChatBody, TextBody)
}


def read_body(fields: Json, kind: type[AnyBody], screen: FieldValidator) -> AnyBody:
    screen.check(fields, _KNOWN[kind], LACKING, instead=_OF_OTHER_ROUTES)
    options = (*_StreamOptions.__struct_fields__, "include_obfuscation")
    screen.check(fields.get("stream_options"), options, within="stream_options")
    return convert(fields, kind)


def _for_echo(body: TextBody) -> Json:
    if body.prompt_logprobs is not None and body.prompt_logprobs != body.alternatives():
        raise InvalidRequest("With echo, logprobs covers the prompt too.", "prompt_logprobs")
    return {"prompt_logprobs": body.alternatives()} | (
        {"max_tokens": 1} if body.only_scores else {}
    )


def to_completion(
    body: ChatBody | TextBody, fields: Mapping[str, Any], settings: ApiSettings
) -> GenerationRequest:
    sampling = {name: fields[name] for name in fields.keys() & _SAMPLING}
    if sampling.get("top_k") == -1:
        sampling["top_k"] = 0
    if sampling.get("seed") == -1:  # which vLLM and llama.cpp take as none
        del sampling["seed"]
    sampling["logprobs"] = body.alternatives()
    if body.stream and body.prompt_logprobs is not None:
        raise InvalidRequest("prompt_logprobs cannot be streamed.", "prompt_logprobs")
    if body.max_completion_tokens:
        sampling["max_tokens"] = body.max_completion_tokens
    if isinstance(body, TextBody) and body.echo:
        sampling |= _for_echo(body)
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    dyn = without_nulls(body.dyn)
    return GenerationRequest(
        model=body.model,
        sources=[body.chat(settings)] if isinstance(body, ChatBody) else body.sources(),
        structured_outputs=body.shape(convert(fields, ShapeFields), settings),
        n=body.n,
        sampling=sampling,
        default_max_tokens=None if isinstance(body, ChatBody) else _COMPLETION_MAX_TOKENS,
        decoding=Decoding(
            stop=tuple(stops),
            include_stop_str_in_output=body.include_stop_str_in_output,
            skip_special_tokens=body.skip_special_tokens,
        ),
        stop_in_reasoning=body.stop_in_reasoning,
        parallel_tool_calls=not isinstance(body, ChatBody) or body.parallel_tool_calls,
        cache_salt=body.cache_salt,
        pin=convert({"dyn": dyn}, _Pinned).dyn,
        backend_options={name: dyn[name] for name in dyn.keys() - set(Pin.__struct_fields__)},
    )
