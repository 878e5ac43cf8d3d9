"""Structured output for the adapters: the grammar backend, its vocabulary and the end tokens."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dyn_cli.backends.common.transformers_processing import load_auto_tokenizer
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.grammar import GRAMMAR_BACKENDS, Grammar, GrammarBackend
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


def select_grammar_backends(
    launch: EngineLaunch, flag: str, named: str | None
) -> list[GrammarBackend]:
    """Return the grammar backends that the engine may use, in order of preference.

    `flag` is the engine's own flag for choosing one. `named` is the backend that the user passed to
    that flag, translated to dyn's name for it, or None.
    """
    allowed = list(launch.grammar_backends)
    if named is None:
        # Engines can start llguidance, which comes first, only on an ordinary tokenizer.json.
        is_plain = has_tokenizer_json(launch.card) and launch.card.tokenizer_mode in ("auto", "hf")
        return allowed if is_plain or len(allowed) == 1 else allowed[1:]
    if named not in GRAMMAR_BACKENDS:
        raise ConfigError(
            f"{flag}: dyn supports only the grammar backends {' and '.join(GRAMMAR_BACKENDS)}, "
            f"not {named}. Choose one with --dyn-grammar-backend."
        )
    if named not in allowed:
        raise ConfigError(
            f"{flag} names {named}, which is not installed or which --dyn-grammar-backend rules "
            "out. Choose the grammar backend with --dyn-grammar-backend alone."
        )
    return [named]


def add_end_tokens(grammar: Grammar, end_token_ids: Sequence[int]) -> str:
    """Return the grammar's source, changed so that any of the model's end tokens may finish it.

    An engine's llguidance matcher may know only the tokenizer's end token, while Gemma and GLM end
    a turn with others. Those would be masked, and free text would run on to `max_tokens`.
    """
    if grammar.backend != "llguidance" or len(end_token_ids) < 2:
        return grammar.source
    start_rule, _, definitions = grammar.source.partition("\n")
    end_tokens = " | ".join(f"<[{token_id}]>" for token_id in end_token_ids)
    return f"{start_rule} ({end_tokens})?\n{definitions}"
