"""Prepares an engine's logprobs for the frontend.

The worker attaches each token's bytes, because the frontend has no cheap way to look them up.
"""

import asyncio
from collections.abc import Sequence
from operator import itemgetter

from dyn_cli.core.errors import EngineError
from dyn_cli.core.request import EngineOutput, Logprob, Request
from dyn_cli.ipc.link import OutputLogprobs
from dyn_cli.processing.tokenizer.token_bytes import TokenBytes

_MIN_LOGPROB = -9999.0  # JSON has no -inf, and this is the value that OpenAI uses in its place.


async def build_output_logprobs(
    request: Request,
    output: EngineOutput,
    used_tokens: int,
    token_bytes: TokenBytes,
    *,
    is_first_step: bool,
) -> OutputLogprobs:
    """Return the logprobs of the output's first `used_tokens` tokens.

    The first step also carries the prompt's logprobs, if the request asks for them.
    """
    prompt_top_count = request.sampling.prompt_logprobs if is_first_step else None
    if prompt_top_count is None:
        return _build(request, output, used_tokens, token_bytes, None)
    # A long prompt's logprobs would hold up the worker's other sequences.
    return await asyncio.to_thread(
        _build, request, output, used_tokens, token_bytes, prompt_top_count
    )


def _build(
    request: Request,
    output: EngineOutput,
    used_tokens: int,
    token_bytes: TokenBytes,
    prompt_top_count: int | None,
) -> OutputLogprobs:
    top_count = request.sampling.logprobs
    tokens = _normalize(output.logprobs, len(output.token_ids), top_count)[:used_tokens]
    prompt = _normalize(output.prompt_logprobs, len(request.token_ids) - 1, prompt_top_count)
    token_ids = {n for entry in (*tokens, *prompt) for n in (entry.token_id, *dict(entry.top))}
    if prompt_top_count is not None:  # The prompt's first token has no logprob, but is shown too.
        token_ids.update(request.token_ids[:1])
    return OutputLogprobs(tokens, prompt, {n: token_bytes(n) for n in token_ids})


def _normalize(
    entries: Sequence[Logprob] | None, token_count: int, top_count: int | None
) -> list[Logprob]:
    """Check the number of entries, keep `top_count` alternatives in each, and replace -inf."""
    if top_count is None:
        return []
    entries = entries or ()
    if len(entries) != token_count:
        raise EngineError(f"The engine returned {len(entries)} logprobs for {token_count} tokens.")
    return [
        Logprob(entry.token_id, max(_MIN_LOGPROB, entry.logprob), _clamp(entry.top[:top_count]))
        for entry in entries
    ]


def _clamp(top: list[tuple[int, float]]) -> list[tuple[int, float]]:
    # No logprob is above 0, so the sum shows that none is too low, and spares new tuples.
    if sum(map(itemgetter(1), top)) >= _MIN_LOGPROB:
        return top
    return [(n, max(_MIN_LOGPROB, logprob)) for n, logprob in top]
