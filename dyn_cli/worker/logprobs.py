"""Prepares an engine's logprobs for the frontend.

The worker attaches each token's bytes, because the frontend has no cheap way to look them up.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from dyn_cli.backends.common.grammars import load_plain_tokenizer
from dyn_cli.core.errors import ConfigError, EngineError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import EngineOutput, Logprob, Request
from dyn_cli.ipc.link import OutputLogprobs
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from dyn_cli.processing.tokenizer.token_bytes import TokenBytes

_MIN_LOGPROB = -9999.0  # JSON has no -inf, and this is the value that OpenAI uses in its place.


def build_output_logprobs(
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
    sampling = request.sampling
    tokens = _normalize(output.logprobs, len(output.token_ids), sampling.logprobs)[:used_tokens]
    prompt_top_count = sampling.prompt_logprobs if is_first_step else None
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
        Logprob(
            entry.token_id,
            max(_MIN_LOGPROB, entry.logprob),
            [(n, max(_MIN_LOGPROB, logprob)) for n, logprob in entry.top[:top_count]],
        )
        for entry in entries
    ]


class LazyTokenBytes:
    """Loads the model's `TokenBytes` on a thread, when the first request needs it."""

    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._lock = asyncio.Lock()
        self._token_bytes: TokenBytes | None = None

    async def load(self, param: str) -> TokenBytes:
        """`param` is the request field to blame if the model has no loadable tokenizer."""
        try:
            async with self._lock:
                if self._token_bytes is None:
                    self._token_bytes = await asyncio.to_thread(_load_token_bytes, self._card)
        except (ConfigError, ImportError) as error:
            raise InvalidRequest(
                f"{param} needs a tokenizer that dyn or transformers can load, and this model has "
                "none.",
                param,
            ) from error
        return self._token_bytes


def _load_token_bytes(card: ModelCard) -> TokenBytes:
    try:
        tokenizer = load_tokenizer(card)
    except ConfigError:
        return _load_token_bytes_with_transformers(card)
    return TokenBytes(
        partial(tokenizer.decode, skip_special_tokens=False),
        tokenizer.id_to_token,
        letter_id=tokenizer.encode("a", add_special_tokens=False).ids[-1],
    )


def _load_token_bytes_with_transformers(card: ModelCard) -> TokenBytes:
    tokenizer = load_plain_tokenizer(card)
    size = len(tokenizer)
    return TokenBytes(
        partial(tokenizer.decode, skip_special_tokens=False),
        lambda token_id: tokenizer.convert_ids_to_tokens(token_id) if token_id < size else None,
        letter_id=tokenizer.encode("a", add_special_tokens=False)[-1],
    )
