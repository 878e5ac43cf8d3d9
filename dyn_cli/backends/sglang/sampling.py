"""From dyn's request to SGLang's, and from its logprobs to dyn's."""

import secrets
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from dyn_cli.backends.common.sampling import rename_sampling_fields
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import Logprob, Request

_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    **dict.fromkeys(("logprobs", "prompt_logprobs", "priority")),  # beside the parameters
}
_MAX_REPETITION_PENALTY = 2


def generate_arguments(request: Request, priority_sign: int | None) -> dict[str, Any]:
    """For `async_generate`. The sign is None if the engine has no priorities."""
    sampling = request.sampling
    if sampling.repetition_penalty > _MAX_REPETITION_PENALTY:
        raise InvalidRequest(
            f"The sglang backend takes a repetition_penalty of up to {_MAX_REPETITION_PENALTY}.",
            "repetition_penalty",
        )
    params = rename_sampling_fields(sampling, _NAMES) | {
        "top_k": sampling.top_k or -1,
        "stop_token_ids": list(sampling.stop_token_ids),
        "logit_bias": {str(n): bias for n, bias in sampling.logit_bias.items()} or None,
    }
    if grammar := request.grammar:
        params["structural_tag" if grammar.backend == "xgrammar" else "ebnf"] = grammar.source
    alternatives = [n for n in (sampling.logprobs, sampling.prompt_logprobs) if n is not None]
    return {
        # SGLang needs unique ids, aborts by prefix, and gives some prefixes a meaning.
        "rid": f"dyn-{request.id}-{secrets.token_hex(6)}",
        "input_ids": request.token_ids,
        "sampling_params": params,
        "stream": True,
        "return_logprob": bool(alternatives),
        "top_logprobs_num": max(alternatives, default=0),
        "logprob_start_len": -1 if sampling.prompt_logprobs is None else 0,
        "priority": priority_sign and priority_sign * sampling.priority,
        "routed_dp_rank": request.dp_rank,
        "cache_salt": request.cache_salt,
        "lora_path": request.adapter,
    }


def logprobs(meta_info: Mapping[str, Any], side: str) -> list[Logprob]:
    """Of the `input` or the `output`. The prompt's first token has none, and is left out."""
    tokens = meta_info.get(f"{side}_token_logprobs") or ()
    tops = meta_info.get(f"{side}_top_logprobs") or ()
    return [
        Logprob(token_id, logprob, [(n, value) for value, n, _ in top or ()])
        for (logprob, token_id, _), top in zip_longest(tokens, tops[: len(tokens)])
        if logprob is not None
    ]
