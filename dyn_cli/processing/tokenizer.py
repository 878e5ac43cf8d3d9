"""Loads a model's tokenizer.json."""

from pathlib import Path

from tokenizers import Tokenizer

from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError


def load_tokenizer(card: ModelCard) -> Tokenizer:
    path = Path(card.tokenizer_dir) / "tokenizer.json"
    if not path.is_file():
        raise ConfigError("the model has no tokenizer.json")
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"{path} cannot be loaded: {error}") from error
    # Some files keep these from training, and they would cut or pad prompts without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
