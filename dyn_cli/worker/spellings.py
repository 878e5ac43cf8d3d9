"""The bytes of the model's tokens. Few requests need them, so the first that does loads them."""

import asyncio
from functools import partial

from dyn_cli.backends.vocabulary import load_plain_tokenizer
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.processing.spelling import Speller
from dyn_cli.processing.tokenizer import load_tokenizer


class Spellings:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._loading = asyncio.Lock()
        self._speller: Speller | None = None

    async def load(self, param: str) -> Speller:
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


def _load_speller(card: ModelCard) -> Speller:
    try:
        ours = load_tokenizer(card)
    except ConfigError:
        return _transformers_speller(card)
    letter_id = ours.encode("a", add_special_tokens=False).ids[-1]
    return Speller(partial(ours.decode, skip_special_tokens=False), ours.id_to_token, letter_id)


def _transformers_speller(card: ModelCard) -> Speller:
    theirs = load_plain_tokenizer(card)
    size = len(theirs)
    return Speller(
        partial(theirs.decode, skip_special_tokens=False),
        lambda token_id: theirs.convert_ids_to_tokens(token_id) if token_id < size else None,
        theirs.encode("a", add_special_tokens=False)[-1],
    )
