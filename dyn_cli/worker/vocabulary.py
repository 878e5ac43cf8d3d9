"""The model's tokenizer, for the requests that need more of it than a postprocessor offers."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from dyn_cli.backends.common.grammars import load_plain_tokenizer
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from dyn_cli.processing.tokenizer.token_bytes import TokenBytes


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """Converts between text and a model's tokens."""

    token_bytes: TokenBytes
    encode: Callable[[str], list[int]]
    """Tokenizes text, without adding special tokens around it."""

    def decode(self, token_ids: Iterable[int]) -> str:
        """Return the text of these tokens, without any incomplete characters."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="ignore")

    def encode_bad_words(self, words: Iterable[str]) -> list[list[int]]:
        """Return the token sequences that vLLM bans for these `bad_words`.

        A word is also banned with a space before it, if the space only changes its first token.
        """
        sequences = []
        for word in dict.fromkeys(word.lstrip() for word in words):
            bare, spaced = self.encode(word), self.encode(f" {word}")
            if not bare:
                raise InvalidRequest("bad_words has an empty word. Remove it.", "bad_words")
            sequences.append(bare)
            if len(spaced) == len(bare) and spaced[0] != bare[0]:
                sequences.append(spaced)
        return sequences


class LazyVocabulary:
    """Loads the model's `Vocabulary` on a thread, when the first request needs it."""

    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._lock = asyncio.Lock()
        self._vocabulary: Vocabulary | None = None

    async def load(self, param: str) -> Vocabulary:
        """`param` is the request field to blame if the model has no loadable tokenizer."""
        try:
            async with self._lock:
                if self._vocabulary is None:
                    self._vocabulary = await asyncio.to_thread(_load_vocabulary, self._card)
        except (ConfigError, ImportError) as error:
            raise InvalidRequest(
                f"{param} needs a tokenizer that dyn or transformers can load, and this model has "
                "none.",
                param,
            ) from error
        return self._vocabulary


def _load_vocabulary(card: ModelCard) -> Vocabulary:
    try:
        tokenizer = load_tokenizer(card)
    except ConfigError:
        return _load_vocabulary_with_transformers(card)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    decode = partial(tokenizer.decode, skip_special_tokens=False)
    return Vocabulary(TokenBytes(decode, tokenizer.id_to_token, encode("a")[-1]), encode)


def _load_vocabulary_with_transformers(card: ModelCard) -> Vocabulary:
    tokenizer = load_plain_tokenizer(card)
    size, encode = len(tokenizer), partial(tokenizer.encode, add_special_tokens=False)
    token_bytes = TokenBytes(
        partial(tokenizer.decode, skip_special_tokens=False),
        lambda token_id: tokenizer.convert_ids_to_tokens(token_id) if token_id < size else None,
        letter_id=encode("a")[-1],
    )
    return Vocabulary(token_bytes, encode)
