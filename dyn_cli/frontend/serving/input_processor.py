"""Turns a `GenerationRequest` into one `PreparedSequence` for each choice."""

import hashlib
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest, PromptTooLong
from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.media import MediaSpan
from dyn_cli.core.packed import PackedPrompt, PromptMedia, pack_tokens
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import ChatContext, Decoding, Request, Sampling
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.serving.held_output import MAX_LOGPROBS_PER_RESPONSE
from dyn_cli.frontend.serving.prompt_encoder import PromptEncoder
from dyn_cli.frontend.serving.request import GenerationRequest, PreparedSequence, RequestContext
from dyn_cli.frontend.serving.support import (
    check_can_parse_calls,
    check_engines_support,
    check_releases_support,
)
from dyn_cli.frontend.serving.truncation import (
    MAX_TOKENS_TO_TRUNCATE,
    PromptTruncation,
    truncate_prompt,
)
from dyn_cli.frontend.validation import FieldNames, convert_fields
from dyn_cli.processing.chat.normalize import extract_text
from dyn_cli.processing.structured_output.strictness import report_unenforced_tools

# vLLM takes 128, the model's own included, and a whole vocabulary of them crashes SGLang.
_MAX_STOP_TOKEN_IDS = 100
_TYPICAL_OUTPUT_TOKENS = 1024


async def build_sequences(
    request: GenerationRequest, encoder: PromptEncoder, context: RequestContext
) -> list[list[PreparedSequence]]:
    """Return the `n` sequences of each prompt, or raise if the model cannot serve the request."""
    model = encoder.model
    names, constraint = request.field_names, _select_constraint(request, model)
    backend_options = _encode_backend_options(request, model)
    adapter = _select_adapter(request, model)
    salt = hash_salt(request.cache_salt)
    groups: list[list[PreparedSequence]] = []
    num_logprobs = 0
    for source in request.sources:
        if isinstance(source, Chat) and source.tools:
            check_can_parse_calls(model, constraint)
        prompt = await _tokenize(source, request, encoder, context, salt)
        sampling = _build_sampling(request, model, prompt)
        if isinstance(source, Prompt) or not model.preprocessor.fits_vocabulary(model.vocab_size):
            check_token_ids(prompt.token_ids, model, names["prompt"])
        first_choice, is_alone = len(groups) * request.n, request.num_sequences == 1
        first = Request(
            id=context.id if is_alone else f"{context.id}-{first_choice}",
            token_ids=[],
            sampling=sampling,
            decoding=_build_decoding(request, model, prompt),
            chat=_build_chat_context(source, model, prompt) if isinstance(source, Chat) else None,
            cache_salt=salt,
            adapter=adapter,
            backend_options=backend_options,
            structured_outputs=constraint,
            thinking_token_budget=_resolve_thinking_budget(request, sampling),
        )
        first, spans = _attach_media(first, prompt.media, model, names)
        check_engines_support(first, model, names)
        check_releases_support(first, model, names)
        num_logprobs += request.n * _estimate_logprobs(sampling, len(prompt.token_ids))
        if num_logprobs > MAX_LOGPROBS_PER_RESPONSE:
            raise InvalidRequest(
                f"This request asks for over {MAX_LOGPROBS_PER_RESPONSE} logprobs. Ask for fewer "
                "top logprobs, or split the request.",
                names["logprobs" if sampling.prompt_logprobs is None else "prompt_logprobs"],
            )
        group = [first]
        for n in range(1, request.n):
            choice_id = f"{context.id}-{first_choice + n}"
            group.append(replace(first, id=choice_id, sampling=sampling.reseeded(n)))
        has_logprobs = sampling.logprobs is not None or sampling.prompt_logprobs is not None
        may_merge = not (has_logprobs or request.shows_each_token)
        groups.append(
            [PreparedSequence(each, prompt.token_ids, may_merge, spans) for each in group]
        )
    return groups


def hash_salt(salt: str | None) -> str | None:
    """Hash a cache salt: engines accept different characters, and some put it into file names."""
    return salt and hashlib.sha256(salt.encode()).hexdigest()


def _attach_media(
    request: Request, media: PromptMedia | None, model: ServedModel, names: FieldNames
) -> tuple[Request, Sequence[MediaSpan]]:
    """Return the request with its media, and the spans that enter its block hashes."""
    if media is None:
        return request, ()
    if request.sampling.prompt_logprobs is not None:
        param = names["prompt_logprobs"]
        raise InvalidRequest(f"{param} cannot be combined with media. Remove it.", param)
    request = replace(request, token_ids=media.unexpanded_ids, media=media.items)
    if all(engine.hashes_media for engine in model.engines):
        return request, media.spans
    salt = hash_salt(" ".join([str(request.cache_salt), *(item.digest for item in media.items)]))
    return replace(request, cache_salt=salt), ()


def check_token_ids(token_ids: Collection[int], model: ServedModel, param: str) -> None:
    """Reject ids beyond the model's vocabulary, which would crash some engines."""
    if not token_ids:
        return
    highest, vocab_size = max(token_ids), model.vocab_size
    if highest >= vocab_size:
        raise InvalidRequest(
            f"{param} has the token id {highest}, and this model's ids end at {vocab_size - 1}.",
            param,
        )


def _select_constraint(request: GenerationRequest, model: ServedModel) -> StructuredOutputs | None:
    """Return the request's constraint, unless it is optional and an engine has no grammars."""
    constraint = request.structured_outputs
    if constraint and constraint.is_optional:
        for engine in model.engines:
            if "structured_outputs" in engine.refusals:
                report_unenforced_tools(f"The {engine.backend} backend has no structured output.")
                return None
    return constraint


def _select_adapter(request: GenerationRequest, model: ServedModel) -> str | None:
    """Return the LoRA adapter that the request names as its `model` or as its `lora_path`."""
    named = None if request.model in model.card.names else request.model or None
    if request.adapter is None:
        return named
    if request.adapter not in model.adapters:
        loaded = ", ".join(model.adapters) or "none"
        raise InvalidRequest(
            f"lora_path is {request.adapter!r}, which is not the name of a loaded LoRA adapter. "
            f"This model has {loaded}.",
            "lora_path",
        )
    if named not in (None, request.adapter):
        raise InvalidRequest("model and lora_path name different adapters. Keep one.", "lora_path")
    return request.adapter


async def _tokenize(
    source: Chat | Text | Prompt,
    request: GenerationRequest,
    encoder: PromptEncoder,
    context: RequestContext,
    salt: str | None,
) -> PackedPrompt:
    model = encoder.model
    truncates, truncation = model.spec.allow_auto_truncate, request.truncation
    if isinstance(source, Prompt):
        prompt = PackedPrompt.from_prompt(source)
    else:
        limit = max(model.context_length, MAX_TOKENS_TO_TRUNCATE if truncation else 0)
        limit = sys.maxsize if truncates else limit
        prompt = await encoder.encode(source, limit, context, salt)
    if request.recording:
        return replace(prompt, media=PromptMedia([request.recording], prompt.token_ids.tolist()))
    if prompt.media:  # A cut could go through an item, so such a prompt is never shortened.
        if truncation:
            param = request.field_names["truncate_prompt_tokens"]
            raise InvalidRequest(f"{param} cannot be combined with media. Remove it.", param)
        return prompt
    if truncation:
        added = pack_tokens()
        if not isinstance(source, Prompt) and source.add_special_tokens:
            added = (await model.preprocessor.encode(Text(""), 0, salt)).token_ids
        prompt = truncate_prompt(prompt, _resolve_truncation(truncation, request, model), added)
    if truncates:  # like SGLang, keep the prompt's beginning
        return replace(prompt, token_ids=prompt.token_ids[: model.max_prompt_tokens])
    return prompt


def _resolve_truncation(
    truncation: PromptTruncation, request: GenerationRequest, model: ServedModel
) -> PromptTruncation:
    """Replace a length of -1 with the most tokens that leave room for `max_tokens`."""
    param = request.field_names["truncate_prompt_tokens"]
    if truncation.max_tokens == 0:
        raise InvalidRequest(f"{param} is 0, which would leave an empty prompt.", param)
    if truncation.max_tokens > 0:
        return truncation
    asked = request.sampling.get("max_tokens") or request.default_max_tokens or 1
    # If no prompt leaves room, the check of `max_tokens` has the better error.
    length = max(1, min(model.context_length - asked, model.max_prompt_tokens))
    return replace(truncation, max_tokens=length)


def _build_sampling(
    request: GenerationRequest, model: ServedModel, prompt: PackedPrompt
) -> Sampling:
    """Validate the client's sampling fields on top of the model's defaults."""
    card, names = model.card, request.field_names
    given = {**request.sampling, **prompt.sampling}
    max_tokens = _resolve_max_tokens(given, request, model, len(prompt.token_ids))
    fields = {**card.default_sampling, **given, "max_tokens": max_tokens}
    sampling = convert_fields(fields, Sampling, names)
    if sampling.min_tokens > max_tokens:
        raise InvalidRequest(
            f"{names['min_tokens']} is {sampling.min_tokens}, but the response can have at most "
            f"{max_tokens} tokens.",
            names["min_tokens"],
        )
    if len(sampling.stop_token_ids) > _MAX_STOP_TOKEN_IDS:
        raise InvalidRequest(
            f"stop_token_ids takes up to {_MAX_STOP_TOKEN_IDS} ids.", "stop_token_ids"
        )
    check_token_ids(sampling.logit_bias, model, "logit_bias")
    check_token_ids(sampling.stop_token_ids, model, "stop_token_ids")
    check_token_ids(sampling.allowed_token_ids or (), model, "allowed_token_ids")
    if sampling.logprobs:
        _check_top_logprobs(sampling.logprobs, model, names["top_logprobs"])
    if sampling.prompt_logprobs:
        _check_top_logprobs(sampling.prompt_logprobs, model, names["prompt_logprobs"])
    # Nothing can follow the end of a grammar, so an end-of-sequence token always ends that output.
    ignores_eos = sampling.ignore_eos and not request.structured_outputs
    eos_ids = () if ignores_eos else card.eos_token_ids + prompt.eos_token_ids
    vocab_size = model.vocab_size
    valid_eos_ids = [token_id for token_id in eos_ids if token_id < vocab_size]
    stop_token_ids = tuple(dict.fromkeys((*sampling.stop_token_ids, *valid_eos_ids)))
    allowed = sampling.allowed_token_ids
    if allowed and sampling.min_tokens and {*allowed} <= {*stop_token_ids}:
        raise InvalidRequest(
            f"allowed_token_ids has only tokens that end the response, which {names['min_tokens']} "
            "rules out.",
            "allowed_token_ids",
        )
    return replace(sampling, stop_token_ids=stop_token_ids)


def _resolve_thinking_budget(request: GenerationRequest, sampling: Sampling) -> int | None:
    """Return the request's thinking budget, or None if `max_tokens` is reached first."""
    budget = request.thinking_token_budget
    return budget if budget is not None and budget < sampling.max_tokens else None


def _resolve_max_tokens(
    given: Mapping[str, Any], request: GenerationRequest, model: ServedModel, prompt_tokens: int
) -> int:
    context_length, card, names = model.context_length, model.card, request.field_names
    room = context_length - prompt_tokens
    if not prompt_tokens:
        raise InvalidRequest("The prompt is empty.", names["prompt"])
    if room < 1:
        raise PromptTooLong(prompt_tokens, context_length)
    if "max_tokens" not in given:
        default = card.default_sampling.get("max_tokens") or request.default_max_tokens
        return min(default or room, room)
    asked = convert_fields({"max_tokens": given["max_tokens"]}, Sampling, names).max_tokens
    asked = min(asked, card.max_tokens_cap or asked)
    if asked > room and not (request.clamp_max_tokens or model.spec.allow_auto_truncate):
        raise InvalidRequest(
            f"The prompt has {prompt_tokens} tokens and {names['max_tokens']} is {asked}, but this "
            f"model's maximum context length is {context_length} tokens. Ask for at most {room}.",
            names["max_tokens"],
        )
    return min(asked, room)


def _build_decoding(
    request: GenerationRequest, model: ServedModel, prompt: PackedPrompt
) -> Decoding:
    asked = request.stop_in_reasoning
    return replace(
        request.decoding,
        stop=tuple(filter(None, (*request.decoding.stop, *prompt.stop))),
        stop_in_reasoning=model.spec.stop_in_reasoning if asked is None else asked,
    )


def _build_chat_context(chat: Chat, model: ServedModel, prompt: PackedPrompt) -> ChatContext:
    continues = extract_text(chat.messages[-1]["content"]) if chat.continue_final_message else None
    return ChatContext(
        tools=chat.tools + chat.deferred_tools,
        template_kwargs=model.card.template_kwargs | chat.template_kwargs,
        continues=continues,
        reasoning_open=prompt.reasoning_open,
    )


def _encode_backend_options(request: GenerationRequest, model: ServedModel) -> bytes | None:
    """Return the options for the model's backend as JSON, and reject those for any other."""
    encoded = None
    for name, options in request.backend_options.items():
        for engine in model.engines:
            if engine.backend != name or not engine.takes_backend_options:
                raise InvalidRequest(
                    f"dyn.{name} has no meaning on the {engine.backend} backend. To pin a "
                    "request, use dyn.worker and dyn.dp_rank.",
                    f"dyn.{name}",
                )
        encoded = msgspec.json.encode(options)
    return encoded


def _check_top_logprobs(count: int, model: ServedModel, param: str) -> None:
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


def _estimate_logprobs(sampling: Sampling, prompt_tokens: int) -> int:
    """Estimate how many logprobs a sequence returns. `max_tokens` is often the whole context."""
    total = 0
    if sampling.prompt_logprobs is not None:
        total += (sampling.prompt_logprobs + 1) * prompt_tokens
    if sampling.logprobs is not None:
        total += (sampling.logprobs + 1) * min(sampling.max_tokens, _TYPICAL_OUTPUT_TOKENS)
    return total
