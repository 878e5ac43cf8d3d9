"""Converts dyn's requests to TensorRT-LLM's arguments, and its results to dyn's outputs."""

import math
import secrets
from typing import Any

import numpy as np
from tensorrt_llm import SamplingParams
from tensorrt_llm.sampling_params import GuidedDecodingParams
from tensorrt_llm.scheduling_params import SchedulingParams

from dyn_cli.backends.common.grammars import add_end_tokens
from dyn_cli.backends.common.sampling import (
    DECISIVE_BIAS,
    build_logit_bias,
    convert_logprobs,
    rename_sampling_fields,
)
from dyn_cli.core.errors import EngineError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import EngineOutput, Logprob, Request, Sampling, Speculation

_RENAMED_FIELDS = {
    "logit_bias": "embedding_bias",
    **dict.fromkeys(("allowed_token_ids", "bad_words")),  # these become part of the bias
    "stop_token_ids": None,  # dyn's worker watches for these
    "priority": None,  # an argument of `generate_async`, not a sampling parameter
}
# Lower temperatures sample greedily, as in vLLM, because dividing by them overflows the logits.
_MIN_TEMPERATURE = 1e-5
_NO_TOKEN = -1


class RequestConverter:
    """Builds the arguments of `LLM.generate_async` for one running engine."""

    def __init__(self, llm: Any, card: ModelCard, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._pins_rank = llm.args.enable_attention_dp
        self._reuses_blocks = llm.args.kv_cache_config.enable_block_reuse
        ends = (getattr(llm.tokenizer, "eos_token_id", None), *card.eos_token_ids, _NO_TOKEN)
        self._end_id = next(token_id for token_id in ends if token_id is not None)

    def build_generate_kwargs(self, request: Request) -> dict[str, Any]:
        kwargs = {
            "inputs": request.token_ids,
            "sampling_params": self._build_sampling_params(request),
            "streaming": True,
            "cache_salt": request.cache_salt,
        }
        if request.sampling.prompt_logprobs is not None and self._reuses_blocks:
            # Bypass the prefix cache with a unique salt. The engine computes no logits for cached
            # tokens, and then scores the rest of the prompt against the wrong tokens.
            kwargs["cache_salt"] = secrets.token_hex(16)
        if self._pins_rank:
            kwargs["scheduling_params"] = SchedulingParams(
                attention_dp_rank=request.dp_rank, attention_dp_relax=False
            )
        if request.sampling.priority:
            kwargs["priority"] = _convert_priority(request.sampling.priority)
        return kwargs

    def _build_sampling_params(self, request: Request) -> Any:
        sampling = request.sampling
        fields = rename_sampling_fields(sampling, _RENAMED_FIELDS) | {
            # The engine may leave the token that it stops at out of its output. So it is told never
            # to stop, and dyn's worker aborts the request at a stop token. `end_id` still names the
            # token that `min_tokens` suppresses.
            "ignore_eos": True,
            "end_id": self._end_id,
            "detokenize": False,
            "temperature": sampling.temperature
            if sampling.temperature >= _MIN_TEMPERATURE
            else 0.0,
            "top_k": sampling.top_k if sampling.top_k < self._vocab_size else 0,
            "min_tokens": sampling.min_tokens or None,
            "seed": _choose_seed(sampling),
            "embedding_bias": self._build_bias(request),
            # Ask for at least one top logprob, because 0 turns logprobs off in some releases.
            "logprobs": None if sampling.logprobs is None else max(sampling.logprobs, 1),
            "prompt_logprobs": None
            if sampling.prompt_logprobs is None
            else max(sampling.prompt_logprobs, 1),
        }
        if request.prefills_only:
            fields["max_tokens"] = 1
        if sampling.presence_penalty or sampling.frequency_penalty:
            fields["prompt_ignore_length"] = len(request.token_ids)
        grammar = request.grammar
        if grammar:
            kind = "structural_tag" if grammar.backend == "xgrammar" else "grammar"
            source = add_end_tokens(grammar, request.sampling.stop_token_ids)
            fields["guided_decoding"] = GuidedDecodingParams(**{kind: source})
            fields["ignore_eos"] = False  # the grammar matcher accepts no token after the end
        return SamplingParams(**fields)

    def _build_bias(self, request: Request) -> Any:
        logit_bias = build_logit_bias(request, "trtllm")
        if not logit_bias:
            return None
        bias = np.zeros(
            self._vocab_size, np.float32
        )  # much faster to turn into a tensor than a list
        bias[list(logit_bias)] = list(logit_bias.values())
        if request.sampling.allowed_token_ids:
            # Lower the other tokens instead, because the repetition penalty scales biased logits.
            bias -= DECISIVE_BIAS
        return bias


def _choose_seed(sampling: Sampling) -> int | None:
    """Return an unsigned seed. Without one, the engine would sample every request from one seed."""
    if sampling.seed is not None:
        return sampling.seed % 2**63
    return secrets.randbits(63) if sampling.temperature else None


def _convert_priority(priority: int) -> float:
    """Map dyn's integer priority (lowest first) to the engine's, from 0 to 1 (highest first).

    The logarithm keeps small priorities distinct in a 32-bit float.
    """
    return 0.5 - math.copysign(math.log2(1 + abs(priority)), priority) / 64


def convert_output(request: Request, result: Any, sent: int) -> EngineOutput:
    """Return the output after the first `sent` tokens. The engine's one result grows in place."""
    (output,) = result.outputs
    if output.finish_reason not in (None, "stop", "length"):
        raise EngineError(
            f"TensorRT-LLM ended the request with finish reason {output.finish_reason}."
        )
    token_ids, sampling = output.token_ids[sent:], request.sampling
    logprobs = None
    if sampling.logprobs is not None:
        logprobs = list(map(convert_logprobs, token_ids, (output.logprobs or ())[sent:]))
    wants_prompt = sampling.prompt_logprobs is not None and not sent
    # The engine's own prompt has the tokens of each image, and the request only a placeholder.
    prompt = result.prompt_token_ids if request.media else request.token_ids
    return EngineOutput(
        token_ids,
        output.finish_reason,
        min(getattr(result, "cached_tokens", 0) or 0, len(prompt)),
        logprobs,
        _convert_prompt_logprobs(request, output) if wants_prompt else None,
        _count_speculation(result),
    )


def _convert_prompt_logprobs(request: Request, output: Any) -> list[Logprob]:
    """Pair the logprobs with the prompt. They run from its second token to the output's first."""
    return list(map(convert_logprobs, request.token_ids[1:], output.prompt_logprobs or ()))


def _count_speculation(result: Any) -> Speculation | None:
    """Return the request's speculative decoding totals, if it has any.

    The engine counts tokens by their position in the draft. Every draft has a first position, so
    that position's count is the number of drafts.
    """
    by_position = getattr(result, "per_pos_drafted", None)
    if not (by_position and by_position[0]):
        return None
    totals = getattr(result, "spec_dec_totals", None)
    accepted, drafted = totals or (sum(result.per_pos_accepted), sum(by_position))
    return Speculation(by_position[0], drafted, accepted)
