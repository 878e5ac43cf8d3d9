"""The one internal request that every dialect becomes, and its expansion into sequences."""

import hashlib
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest, PromptTooLong
from dyn_cli.core.features import uses_feature
from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import ChatContext, Decoding, Request, Sampling
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.fields import convert
from dyn_cli.frontend.serving.prompt_size import encode_within
from dyn_cli.processing.chat.normalize import extract_text

_MAX_STOP_TOKENS = 100  # vLLM takes 128 with the model's own, and a whole vocabulary kills SGLang
_MAX_LOGPROBS = 2**19  # each takes some 500 bytes on its way out
_USUAL_ANSWER_TOKENS = 1024


class Pin(Struct, frozen=True):
    worker: str | None = None
    dp_rank: int | None = None


class GenerationRequest(Struct, frozen=True, kw_only=True):
    model: str | None
    sources: Sequence[Chat | Text | Prompt]
    n: int = 1
    sampling: Mapping[str, Any] = {}
    """The fields of `Sampling` that the client set. They are checked with the model's defaults."""
    default_max_tokens: int | None = None
    """The dialect's own default; without one, an answer may fill the context."""
    may_fill_context: bool = False
    """A `max_tokens` for which the context has no room is lowered, and not refused."""
    decoding: Decoding = Decoding()
    stop_in_reasoning: bool | None = None
    """None leaves it to the server."""
    cache_salt: str | None = None
    structured_outputs: StructuredOutputs | None = None
    parallel_tool_calls: bool = True
    pin: Pin = Pin()
    backend_options: Mapping[str, Any] = {}
    """By backend name."""

    @property
    def answers(self) -> int:
        return len(self.sources) * self.n


async def build_sequences(
    completion: GenerationRequest, model: ServedModel, request_id: str, size_bytes: int
) -> list[list[Request]]:
    """For each prompt, its `n` sequences. Whatever the frontend can refuse is refused here."""
    backend_options = _backend_options(completion, model)
    adapter = None if completion.model in model.card.names else completion.model or None
    # Engines differ in the salts that they take, and some put them into file names.
    salt = completion.cache_salt and hashlib.sha256(completion.cache_salt.encode()).hexdigest()
    shape = completion.structured_outputs
    forces_calls = shape and shape.calls and shape.calls.required
    if shape:
        _check_can_end(completion, shape)
    groups: list[list[Request]] = []
    logprobs = 0
    for source in completion.sources:
        if isinstance(source, Chat) and source.tools and not forces_calls:
            _check_takes_tools(model)
        if isinstance(source, Prompt):
            prompt = source
        else:
            limit = sys.maxsize if model.plan.allow_auto_truncate else model.context_length
            prompt = await encode_within(limit, model, source, size_bytes, salt)
        if model.plan.allow_auto_truncate:  # like SGLang, keep the prompt's beginning
            kept = prompt.token_ids[: model.max_prompt_tokens]
            prompt = msgspec.structs.replace(prompt, token_ids=kept)
        sampling = _sampling(completion, model, prompt)
        _check_top_logprobs(sampling, model, is_chat=isinstance(source, Chat))
        if isinstance(source, Prompt) or not model.preprocessing.stays_below(model.vocab_size):
            check_vocabulary(prompt.token_ids, model, "prompt")
        first = len(groups) * completion.n
        groups.append(
            [
                Request(
                    id=request_id if completion.answers == 1 else f"{request_id}-{first + n}",
                    token_ids=prompt.token_ids,
                    sampling=sampling.reseeded(n) if n else sampling,
                    decoding=_decoding(completion, model, prompt),
                    chat=_context(source, model, prompt) if isinstance(source, Chat) else None,
                    cache_salt=salt,
                    adapter=adapter,
                    backend_options=backend_options,
                    structured_outputs=shape,
                )
                for n in range(completion.n)
            ]
        )
        _check_honoured(groups[-1][0], model)
        if (logprobs := logprobs + completion.n * _logprobs_in(groups[-1][0])) > _MAX_LOGPROBS:
            raise InvalidRequest(
                f"This request asks for over {_MAX_LOGPROBS} logprobs. Ask for fewer alternatives, "
                "or split it up.",
                "logprobs" if sampling.prompt_logprobs is None else "prompt_logprobs",
            )
    return groups


def check_vocabulary(token_ids: Collection[int], model: ServedModel, param: str) -> None:
    """An id past the embedding table would crash some engines."""
    if token_ids and (highest := max(token_ids)) >= (size := model.vocab_size):
        raise InvalidRequest(
            f"{param} has the token id {highest}, and this model's ids end at {size - 1}.", param
        )


def _check_top_logprobs(sampling: Sampling, model: ServedModel, *, is_chat: bool) -> None:
    asked = {
        "top_logprobs" if is_chat else "logprobs": sampling.logprobs,
        "prompt_logprobs": sampling.prompt_logprobs,
    }
    for param, count in asked.items():
        if not count:
            continue
        if 0 <= model.card.max_logprobs < count:
            raise InvalidRequest(
                f"{param} is {count}, and this server allows up to {model.card.max_logprobs}. Ask "
                "for fewer, or raise --max-logprobs.",
                param,
            )
        if count > model.vocab_size:
            raise InvalidRequest(
                f"{param} is {count}, and the model has only {model.vocab_size} tokens.", param
            )


def _logprobs_in(request: Request) -> int:
    """An answer counts at a usual length, since `max_tokens` is often the whole context."""
    sampling = request.sampling
    sides = (
        (sampling.prompt_logprobs, len(request.token_ids)),
        (sampling.logprobs, min(sampling.max_tokens, _USUAL_ANSWER_TOKENS)),
    )
    return sum((top + 1) * tokens for top, tokens in sides if top is not None)


def _check_honoured(request: Request, model: ServedModel) -> None:
    for engine in model.engines:
        for name, note in engine.refusals.items():
            if uses_feature(request, name):
                fix = note or "Leave it out."
                raise InvalidRequest(
                    f"The {engine.backend} backend cannot honour {name}. {fix}", name
                )


def _check_can_end(completion: GenerationRequest, shape: StructuredOutputs) -> None:
    """Only the grammar may say where the answer ends."""
    given = {**completion.sampling, "stop": any(completion.decoding.stop)}
    for name in filter(given.get, ("stop", "stop_token_ids", "min_tokens", "ignore_eos")):
        raise InvalidRequest(
            f"{name} could break the shape that {shape.param} asks for. Leave it out.", name
        )


def _check_takes_tools(model: ServedModel) -> None:
    if not (model.card.tool_parser or model.plan.postprocessor.code == "user"):
        raise InvalidRequest(
            f"{model.card.name} is served without a tool-call parser, so it cannot use tools. "
            "Start dyn with --tool-call-parser, or with a --chat-template that has tool calls.",
            "tools",
        )


def _context(chat: Chat, model: ServedModel, prompt: Prompt) -> ChatContext:
    return ChatContext(
        tools=chat.tools,
        template_kwargs=model.card.template_kwargs | chat.template_kwargs,
        continues=extract_text(chat.messages[-1]["content"])
        if chat.continue_final_message
        else None,
        reasoning_open=prompt.reasoning_open,
    )


def _decoding(completion: GenerationRequest, model: ServedModel, prompt: Prompt) -> Decoding:
    asked = completion.stop_in_reasoning
    return msgspec.structs.replace(
        completion.decoding,
        stop=tuple(filter(None, (*completion.decoding.stop, *prompt.stop))),
        stop_in_reasoning=model.plan.stop_in_reasoning if asked is None else asked,
    )


def _sampling(completion: GenerationRequest, model: ServedModel, prompt: Prompt) -> Sampling:
    card = model.card
    given = {**completion.sampling, **prompt.sampling}
    limit = _max_tokens(given, completion, model, len(prompt.token_ids))
    sampling = convert({**card.default_sampling, **given, "max_tokens": limit}, Sampling)
    if sampling.min_tokens > limit:
        raise InvalidRequest(
            f"min_tokens is {sampling.min_tokens}, but the answer can have at most {limit} tokens.",
            "min_tokens",
        )
    if len(sampling.stop_token_ids) > _MAX_STOP_TOKENS:
        raise InvalidRequest(
            f"stop_token_ids takes up to {_MAX_STOP_TOKENS} ids.", "stop_token_ids"
        )
    check_vocabulary(sampling.logit_bias, model, "logit_bias")
    check_vocabulary(sampling.stop_token_ids, model, "stop_token_ids")
    eos = () if sampling.ignore_eos else card.eos_token_ids + prompt.eos_token_ids
    known_eos = filter(model.vocab_size.__gt__, eos)
    stop_token_ids = tuple(dict.fromkeys((*sampling.stop_token_ids, *known_eos)))
    return msgspec.structs.replace(sampling, stop_token_ids=stop_token_ids)


def _max_tokens(
    given: Mapping[str, Any], completion: GenerationRequest, model: ServedModel, prompt_tokens: int
) -> int:
    context, card = model.context_length, model.card
    room = context - prompt_tokens
    if not prompt_tokens:
        raise InvalidRequest("The prompt is empty.", "prompt")
    if room < 1:
        raise PromptTooLong(prompt_tokens, context)
    if "max_tokens" not in given:
        default = card.default_sampling.get("max_tokens") or completion.default_max_tokens
        return min(default or room, room)
    asked = convert({"max_tokens": given["max_tokens"]}, Sampling).max_tokens
    asked = min(asked, card.max_tokens_cap or asked)
    if asked > room and not (completion.may_fill_context or model.plan.allow_auto_truncate):
        raise InvalidRequest(
            f"The prompt has {prompt_tokens} tokens and max_tokens is {asked}, but this model's "
            f"maximum context length is {context} tokens. Ask for at most {room}.",
            "max_tokens",
        )
    return min(asked, room)


def _backend_options(completion: GenerationRequest, model: ServedModel) -> bytes | None:
    encoded = None
    for name, options in completion.backend_options.items():
        for engine in model.engines:
            if engine.backend != name or not engine.takes_backend_options:
                raise InvalidRequest(
                    f"dyn.{name} has no meaning on the {engine.backend} backend. To pin a "
                    "request, use dyn.worker and dyn.dp_rank.",
                    f"dyn.{name}",
                )
        encoded = msgspec.json.encode(options)
    return encoded
