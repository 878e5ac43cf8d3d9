"""Loads a model's vocabulary in the forms that the grammar libraries need."""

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
    """Describe the model's vocabulary, without reading a file until a grammar library needs it."""
    return GrammarVocabulary(
        size=size,
        eos_token_ids=tuple(token_id for token_id in card.eos_token_ids if token_id < size),
        load_tokenizer_json=partial(_read_tokenizer_json, card),
        load_transformers_tokenizer=partial(load_plain_tokenizer, card),
    )


def has_tokenizer_json(card: ModelCard) -> bool:
    """Return whether tokenizer.json alone defines the model's tokenizer, without custom code."""
    return Path(card.tokenizer_dir, "tokenizer.json").is_file() and not card.has_tokenizer_code


def load_plain_tokenizer(card: ModelCard) -> Any:
    """Load the model's vocabulary as an ordinary transformers tokenizer, whatever its format."""
    mistral_file = find_mistral_tokenizer(Path(card.tokenizer_dir))
    if mistral_file is None:
        return load_auto_tokenizer(replace(card, tokenizer_mode="auto"))
    import transformers

    # AutoTokenizer would wrap mistral-common, which the grammar libraries cannot read.
    try:
        if has_tokenizer_json(card) or mistral_file.name == "tekken.json":
            return transformers.PreTrainedTokenizerFast.from_pretrained(card.tokenizer_dir)
        # Mistral's older tokenizers are SentencePiece models with a different file name.
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "tokenizer.model").symlink_to(mistral_file)
            return transformers.LlamaTokenizer.from_pretrained(directory)
    except (ImportError, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"transformers cannot convert {mistral_file}: {cause}") from error


def _read_tokenizer_json(card: ModelCard) -> str:
    """Return the text of the model's tokenizer.json, converting another format if necessary."""
    if has_tokenizer_json(card):
        return Path(card.tokenizer_dir, "tokenizer.json").read_text("utf-8")
    converted = getattr(load_plain_tokenizer(card), "backend_tokenizer", None)
    if converted is None:
        # The worker puts the grammar backend's name before this message.
        raise ConfigError("it needs a tokenizer.json, and this model has none")
    return str(converted.to_str())
