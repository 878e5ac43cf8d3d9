"""Converts dyn's requests to SGLang's arguments, and SGLang's chunks to dyn's outputs."""

import secrets
from collections.abc import Mapping
from http import HTTPStatus
from itertools import zip_longest
from typing import Any

from dyn_cli.backends.common.sampling import build_logit_bias, rename_sampling_fields
from dyn_cli.core.errors import EngineError, InvalidRequest, RequestError, ServiceUnavailable
from dyn_cli.core.request import EngineOutput, Logprob, Request, Sampling, Speculation

_RENAMED_FIELDS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    # These are arguments of `async_generate`, not sampling parameters.
    **dict.fromkeys(("logprobs", "prompt_logprobs", "priority")),
    **dict.fromkeys(("allowed_token_ids", "bad_words")),  # These become part of `logit_bias`.
}
_MAX_REPETITION_PENALTY = 2
_ERRORS_BY_ABORT_STATUS: dict[object, type[RequestError]] = {
    HTTPStatus.BAD_REQUEST: InvalidRequest,
    HTTPStatus.TOO_MANY_REQUESTS: ServiceUnavailable,
    HTTPStatus.SERVICE_UNAVAILABLE: ServiceUnavailable,
}


def build_generate_kwargs(request: Request, priority_sign: int | None) -> dict[str, Any]:
    """Return the keyword arguments of `Engine.async_generate`.

    dyn runs the lowest priority value first. `priority_sign` is 1 if SGLang does too, -1 if it runs
    the highest first, and None if priority scheduling is off.
    """
    sampling = request.sampling
    if sampling.repetition_penalty > _MAX_REPETITION_PENALTY:
        raise InvalidRequest(
            f"The sglang backend supports a repetition_penalty of at most "
            f"{_MAX_REPETITION_PENALTY}.",
            "repetition_penalty",
        )
    logit_bias = build_logit_bias(request, "sglang")
    params = rename_sampling_fields(sampling, _RENAMED_FIELDS) | {
        "top_k": sampling.top_k or -1,
        "stop_token_ids": list(sampling.stop_token_ids),
        "logit_bias": {str(n): bias for n, bias in logit_bias.items()} or None,
    }
    grammar = request.grammar
    if grammar:
        params["structural_tag" if grammar.backend == "xgrammar" else "ebnf"] = grammar.source
    top_logprobs = [n for n in (sampling.logprobs, sampling.prompt_logprobs) if n is not None]
    return {
        # SGLang needs unique request ids, aborts requests by id prefix, and treats some prefixes
        # specially. So a client's id cannot be used as it is.
        "rid": f"dyn-{request.id}-{secrets.token_hex(6)}",
        "input_ids": request.token_ids,
        "sampling_params": params,
        "stream": True,
        "return_logprob": bool(top_logprobs),
        "top_logprobs_num": max(top_logprobs, default=0),
        "logprob_start_len": -1 if sampling.prompt_logprobs is None else 0,
        "priority": priority_sign and priority_sign * sampling.priority,
        "routed_dp_rank": request.dp_rank,
        "cache_salt": request.cache_salt,
        "lora_path": request.adapter,
    }


def convert_output(
    sampling: Sampling, token_ids: list[int], meta_info: Mapping[str, Any]
) -> EngineOutput:
    """Convert one streamed chunk, or raise if the chunk says that SGLang aborted the request."""
    finish = meta_info.get("finish_reason") or {}
    if finish.get("type") == "abort":
        error_type = _ERRORS_BY_ABORT_STATUS.get(finish.get("status_code"), EngineError)
        raise error_type(f"SGLang aborted the request: {finish.get('message')}")
    speculation = None
    drafts = meta_info.get("spec_verify_ct")
    if drafts:
        speculation = Speculation(
            drafts, meta_info["spec_num_proposed_drafts"], meta_info["spec_num_correct_drafts"]
        )
    return EngineOutput(
        list(token_ids),
        finish.get("type"),
        meta_info.get("cached_tokens") or 0,
        None if sampling.logprobs is None else _convert_logprobs(meta_info, "output"),
        None if sampling.prompt_logprobs is None else _convert_logprobs(meta_info, "input"),
        speculation,
    )


def _convert_logprobs(meta_info: Mapping[str, Any], side: str) -> list[Logprob]:
    """Return the `input` or `output` logprobs. The prompt's first token has none and is skipped."""
    tokens = meta_info.get(f"{side}_token_logprobs") or ()
    tops = meta_info.get(f"{side}_top_logprobs") or ()
    return [
        Logprob(token_id, logprob, [(n, value) for value, n, _ in top or ()])
        for (logprob, token_id, _), top in zip_longest(tokens, tops[: len(tokens)])
        if logprob is not None
    ]
