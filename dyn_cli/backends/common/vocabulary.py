"""A model's vocabulary, for the grammar libraries."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dyn_cli.backends.common.transformers_processing import load_auto_tokenizer
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.grammar.protocol import GrammarVocabulary
from dyn_cli.processing.model_files import find_mistral_tokenizer


def build_grammar_vocabulary(card: ModelCard, size: int) -> GrammarVocabulary:
    """Nothing is read until a library asks."""
    return GrammarVocabulary(
        size=size,
        eos_token_ids=tuple(n for n in card.eos_token_ids if n < size),
        tokenizer_json=partial(_tokenizer_json, card),
        transformers_tokenizer=partial(load_plain_tokenizer, card),
    )


def has_tokenizer_json(card: ModelCard) -> bool:
    return Path(card.tokenizer_dir, "tokenizer.json").is_file() and not card.has_tokenizer_code


def load_plain_tokenizer(card: ModelCard) -> Any:
    """Load the model's vocabulary as an ordinary tokenizer of transformers, whatever its format."""
    mistrals = find_mistral_tokenizer(Path(card.tokenizer_dir))
    if mistrals is None:
        return load_auto_tokenizer(replace(card, tokenizer_mode="auto"))
    import transformers

    # AutoTokenizer would wrap mistral-common, which the grammar libraries cannot read.
    try:
        if has_tokenizer_json(card) or mistrals.name == "tekken.json":
            return transformers.PreTrainedTokenizerFast.from_pretrained(card.tokenizer_dir)
        with tempfile.TemporaryDirectory() as folder:  # it is SentencePiece under another name
            Path(folder, "tokenizer.model").symlink_to(mistrals)
            return transformers.LlamaTokenizer.from_pretrained(folder)
    except (ImportError, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"transformers cannot convert {mistrals}: {cause}") from error


def _tokenizer_json(card: ModelCard) -> str:
    if has_tokenizer_json(card):
        return Path(card.tokenizer_dir, "tokenizer.json").read_text("utf-8")
    if (fast := getattr(load_plain_tokenizer(card), "backend_tokenizer", None)) is None:
        raise ConfigError("it needs a tokenizer.json, and this model has none")
    return str(fast.to_str())
