"""Loads a model's tokenizer.json, with version 0.x or 1.x of the `tokenizers` library."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard

HAS_TOKENIZERS_V1 = hasattr(Tokenizer, "compile")
"""Version 1 encodes about 30 times as fast as 0.x, but transformers pins 0.x."""


def get_tokenizer_path(card: ModelCard) -> Path:
    return Path(card.tokenizer_dir) / "tokenizer.json"


def load_tokenizer(card: ModelCard) -> Tokenizer:
    """Return the model's tokenizer, or raise `ConfigError`.

    With version 1 this is a compiled tokenizer, so callers may use only the methods that it shares
    with the 0.x class.
    """
    path = get_tokenizer_path(card)
    if not path.is_file():
        raise ConfigError("the model has no tokenizer.json")
    return _load_file(path, card.tokenizer_digest)


def read_decoder_type(card: ModelCard) -> str | None:
    """Return the type of the tokenizer's decoder, which a compiled tokenizer does not expose."""
    fields = msgspec.json.decode(get_tokenizer_path(card).read_bytes(), type=dict[str, msgspec.Raw])
    decoder: dict[str, str] = msgspec.json.decode(fields.get("decoder", b"null")) or {}
    return decoder.get("type")


@lru_cache(1)  # Several parts of a worker load the same tokenizer.
def _load_file(path: Path, digest: str) -> Tokenizer:
    """`digest` is only part of the cache key, so that a changed file is loaded again."""
    try:
        return _prepare(Tokenizer.from_file(str(path)))
    except Exception as error:  # The library raises a bare `Exception`.
        raise ConfigError(f"{path} cannot be loaded: {error}") from error


def _prepare(loaded: Any) -> Tokenizer:
    # Some files keep truncation and padding from training, which would silently change prompts.
    if HAS_TOKENIZERS_V1:
        loaded.truncation = loaded.padding = None
    else:
        loaded.no_truncation()
        loaded.no_padding()
    tokenizer: Tokenizer = loaded.compile() if HAS_TOKENIZERS_V1 else loaded
    return tokenizer
