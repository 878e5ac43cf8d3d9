"""Readies an engine's logprobs for the frontend, which has no cheap way to spell tokens."""

import asyncio
from collections.abc import Sequence
from functools import partial

from dyn_cli.backends.common.vocabulary import load_plain_tokenizer
from dyn_cli.core.errors import ConfigError, EngineError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import EngineOutput, Logprob, Request
from dyn_cli.ipc.link import OutputLogprobs
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from dyn_cli.processing.tokenizer.token_bytes import TokenBytes

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, since JSON has no infinity


def scores_of(
    request: Request, output: EngineOutput, used: int, spell: TokenBytes, *, first: bool
) -> OutputLogprobs:
    """For the first `used` tokens of the output."""
    sampling = request.sampling
    tokens = _fitted(output.logprobs, len(output.token_ids), sampling.logprobs)[:used]
    wanted = sampling.prompt_logprobs if first else None
    prompt = _fitted(output.prompt_logprobs, len(request.token_ids) - 1, wanted)
    named = {n for entry in (*tokens, *prompt) for n in (entry.token_id, *dict(entry.top))}
    named.update(request.token_ids[:1] if wanted is not None else ())
    return OutputLogprobs(tokens, prompt, {n: spell(n) for n in named})


def _fitted(given: Sequence[Logprob] | None, count: int, alternatives: int | None) -> list[Logprob]:
    if alternatives is None:
        return []
    if len(given := given or ()) != count:
        raise EngineError(f"The engine gave {len(given)} logprobs for {count} tokens.")
    return [
        Logprob(
            entry.token_id,
            max(_IMPOSSIBLE, entry.logprob),
            [(n, max(_IMPOSSIBLE, value)) for n, value in entry.top[:alternatives]],
        )
        for entry in given
    ]


class LazyTokenBytes:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._loading = asyncio.Lock()
        self._speller: TokenBytes | None = None

    async def load(self, param: str) -> TokenBytes:
        """`param` is the request field that needs them."""
        try:
            async with self._loading:
                self._speller = self._speller or await asyncio.to_thread(_load_speller, self._card)
        except (ConfigError, ImportError) as error:
            raise InvalidRequest(
                f"{param} needs a tokenizer that dyn or transformers can load, and this model has "
                "none.",
                param,
            ) from error
        return self._speller


def _load_speller(card: ModelCard) -> TokenBytes:
    try:
        ours = load_tokenizer(card)
    except ConfigError:
        return _transformers_speller(card)
    letter_id = ours.encode("a", add_special_tokens=False).ids[-1]
    return TokenBytes(partial(ours.decode, skip_special_tokens=False), ours.id_to_token, letter_id)


def _transformers_speller(card: ModelCard) -> TokenBytes:
    theirs = load_plain_tokenizer(card)
    size = len(theirs)
    return TokenBytes(
        partial(theirs.decode, skip_special_tokens=False),
        lambda token_id: theirs.convert_ids_to_tokens(token_id) if token_id < size else None,
        theirs.encode("a", add_special_tokens=False)[-1],
    )
