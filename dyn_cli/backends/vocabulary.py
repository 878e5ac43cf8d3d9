"""A model's vocabulary, for the grammar libraries."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from dyn_cli.backends.transformers_processing import auto_tokenizer
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError
from dyn_cli.grammar.protocol import Vocabulary


def vocabulary_of(card: ModelCard, size: int) -> Vocabulary:
    """Nothing is read until a library asks."""
    card = replace(card, tokenizer_mode="auto")
    return Vocabulary(
        size=size,
        eos_token_ids=tuple(n for n in card.eos_token_ids if n < size),
        tokenizer_json=partial(_tokenizer_json, card),
        transformers_tokenizer=partial(auto_tokenizer, card),
    )


def has_tokenizer_json(card: ModelCard) -> bool:
    return Path(card.tokenizer_dir, "tokenizer.json").is_file() and not card.has_tokenizer_code


def _tokenizer_json(card: ModelCard) -> str:
    if has_tokenizer_json(card):
        return Path(card.tokenizer_dir, "tokenizer.json").read_text("utf-8")
    if (fast := getattr(auto_tokenizer(card), "backend_tokenizer", None)) is None:
        raise ConfigError("it needs a tokenizer.json, and this model has none")
    return str(fast.to_str())
