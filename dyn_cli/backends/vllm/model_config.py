"""Builds vLLM's `ModelConfig` without weights or a device, and words its errors.

This module is separate so that the preprocessor and postprocessor need not import the engine.
"""

from pathlib import Path
from typing import Any

from vllm.config import ModelConfig

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.processing.model_files import find_mistral_tokenizer


def build_model_config(card: ModelCard) -> Any:
    try:
        return ModelConfig(
            model=card.model_dir,
            tokenizer=card.tokenizer_dir,
            tokenizer_mode=resolve_tokenizer_mode(card),
            trust_remote_code=card.trust_remote_code,
        )
    except (ValueError, OSError) as error:
        raise ConfigError(f"vLLM cannot read this model: {describe_error(error)}") from error


def resolve_tokenizer_mode(card: ModelCard) -> str:
    """Return the tokenizer mode, with `auto` resolved to `mistral` for Mistral's own format.

    vLLM detects that format from the names of the weight files, which may not be downloaded yet.
    """
    directory = Path(card.tokenizer_dir)
    if card.tokenizer_mode != "auto" or (directory / "tokenizer.json").exists():
        return card.tokenizer_mode
    return "mistral" if find_mistral_tokenizer(directory) else "auto"


def describe_error(error: Exception) -> str:
    """Return an error's message, without the dump of all arguments that pydantic appends."""
    list_errors = getattr(error, "errors", None)
    if not callable(list_errors):
        return str(error)
    return "; ".join(
        ": ".join([*map(str, item["loc"]), item["msg"].removeprefix("Value error, ")])
        for item in list_errors()
    )
