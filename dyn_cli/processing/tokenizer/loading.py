"""Loads a model's tokenizer.json, with either generation of the library."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard

IS_FAST = hasattr(Tokenizer, "compile")
"""Version 1 is some 30 times as fast. transformers pins the version before it."""


def get_tokenizer_path(card: ModelCard) -> Path:
    return Path(card.tokenizer_dir) / "tokenizer.json"


def load_tokenizer(card: ModelCard) -> Tokenizer:
    """Use only the methods that version 1's compiled tokenizer has too."""
    if not (path := get_tokenizer_path(card)).is_file():
        raise ConfigError("the model has no tokenizer.json")
    return _load(path, card.tokenizer_digest)


def decoder_of(card: ModelCard) -> str | None:
    """Its type. Version 1's compiled tokenizer does not tell."""
    parts = msgspec.json.decode(get_tokenizer_path(card).read_bytes(), type=dict[str, msgspec.Raw])
    decoder: dict[str, str] = msgspec.json.decode(parts.get("decoder", b"null")) or {}
    return decoder.get("type")


@lru_cache(1)  # a worker has several uses for it
def _load(path: Path, digest: str) -> Tokenizer:
    try:
        return _without_cutting_or_padding(Tokenizer.from_file(str(path)))
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"{path} cannot be loaded: {error}") from error


def _without_cutting_or_padding(loaded: Any) -> Tokenizer:
    """Some files keep these from training, and they would change prompts without a word."""
    if IS_FAST:
        loaded.truncation = loaded.padding = None
    else:
        loaded.no_truncation()
        loaded.no_padding()
    tokenizer: Tokenizer = loaded.compile() if IS_FAST else loaded
    return tokenizer
