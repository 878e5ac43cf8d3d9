"""Readies an engine's logprobs for the frontend, which has no cheap way to spell tokens."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from dyn_cli.backends.transformers_processing import auto_tokenizer
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError, EngineError, InvalidRequest
from dyn_cli.core.request import EngineOutput, Logprob, Request
from dyn_cli.link.messages import Scores
from dyn_cli.processing.spelling import Speller
from dyn_cli.processing.tokenizer import load_tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, since JSON has no infinity


class Scorer:
    """Few clients ask for logprobs, so the tokenizer is loaded for the first that does."""

    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._loading = asyncio.Lock()
        self._speller: Speller | None = None

    async def scores(
        self, request: Request, output: EngineOutput, used: int, *, first: bool
    ) -> Scores:
        """For the first `used` tokens of the output."""
        sampling = request.sampling
        tokens = _fitted(output.logprobs, len(output.token_ids), sampling.logprobs)[:used]
        wanted = sampling.prompt_logprobs if first else None
        prompt = _fitted(output.prompt_logprobs, len(request.token_ids) - 1, wanted)
        async with self._loading:
            self._speller = self._speller or await asyncio.to_thread(_load_speller, self._card)
        named = {n for entry in (*tokens, *prompt) for n in (entry.token_id, *dict(entry.top))}
        return Scores(tokens, prompt, {n: self._speller(n) for n in named})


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


def _load_speller(card: ModelCard) -> Speller:
    try:
        ours = load_tokenizer(card)
    except ConfigError:
        return _transformers_speller(card)
    letter_id = ours.encode("a", add_special_tokens=False).ids[-1]
    return Speller(partial(ours.decode, skip_special_tokens=False), ours.id_to_token, letter_id)


def _transformers_speller(card: ModelCard) -> Speller:
    try:
        theirs = auto_tokenizer(replace(card, tokenizer_mode="auto"))
    except (ConfigError, ImportError) as error:
        raise InvalidRequest(
            "logprobs need a tokenizer that dyn or transformers can load, and this model has none.",
            "logprobs",
        ) from error
    size = len(theirs)
    return Speller(
        partial(theirs.decode, skip_special_tokens=False),
        lambda token_id: theirs.convert_ids_to_tokens(token_id) if token_id < size else None,
        theirs.encode("a", add_special_tokens=False)[-1],
    )
