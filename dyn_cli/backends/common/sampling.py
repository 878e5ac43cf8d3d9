"""Converts dyn's sampling parameters to an engine's, and the engine's logprobs back to dyn's."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import msgspec

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import Logprob, Request, Sampling

LOGIT_BIAS_NOTES = {
    "allowed_token_ids": (
        "dyn passes the tokens as a `logit_bias`, and rejects them beside structured output."
    ),
    "bad_words": "dyn passes the words as a `logit_bias`, so each must be a single token.",
}
"""The feature notes of a backend that uses `build_logit_bias`."""
# This outweighs any logit, and is small enough to keep the logits' precision in a 32-bit float.
DECISIVE_BIAS = 512.0


def rename_sampling_fields(sampling: Sampling, names: Mapping[str, str | None]) -> dict[str, Any]:
    """Return every sampling field under the engine's name for it, so no engine default applies.

    `names` maps dyn's names to the engine's. A field that maps to None is left out, for the caller
    to handle. A field that is not listed keeps its name, so an engine that lacks it raises an error
    instead of ignoring it.
    """
    fields = msgspec.structs.asdict(sampling).items()
    return {engine_name: value for name, value in fields if (engine_name := names.get(name, name))}


def build_logit_bias(request: Request, backend: str) -> dict[int, float]:
    """Return a `logit_bias` that also enforces `allowed_token_ids` and `bad_words`.

    This is for engines that have neither field. Raise `InvalidRequest` if a bias is not enough.
    """
    sampling, bias = request.sampling, request.sampling.logit_bias
    if sampling.allowed_token_ids:
        if request.grammar:  # Where the grammar allows none of these tokens, it would win.
            raise InvalidRequest(
                f"The {backend} backend cannot combine allowed_token_ids with structured output. "
                "Remove one of them.",
                "allowed_token_ids",
            )
        bias = {n: bias.get(n, 0) + DECISIVE_BIAS for n in sampling.allowed_token_ids}
    if any(len(token_ids) > 1 for token_ids in request.bad_words_token_ids):
        raise InvalidRequest(
            f"The {backend} backend supports only bad_words that are a single token each. "
            "/tokenize shows a word's tokens.",
            "bad_words",
        )
    return bias | {token_id: -DECISIVE_BIAS for (token_id,) in request.bad_words_token_ids}


def convert_logprobs(token_id: int, entries: Mapping[int, Any]) -> Logprob:
    """Convert one position's logprobs from the format that vLLM and TensorRT-LLM share.

    `entries` holds the token itself and the most likely tokens, keyed by token id.
    """
    top = ((top_id, entry.logprob) for top_id, entry in entries.items())
    return Logprob(
        token_id, entries[token_id].logprob, sorted(top, key=itemgetter(1), reverse=True)
    )
