"""vLLM's view of a model, made without weights or a device."""

from pathlib import Path
from typing import Any

from vllm.config import ModelConfig

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.processing.model_files import find_mistral_tokenizer


def model_config(card: ModelCard) -> Any:
    try:
        return ModelConfig(
            model=card.model_dir,
            tokenizer=card.tokenizer_dir,
            tokenizer_mode=tokenizer_mode(card),
            trust_remote_code=card.trust_remote_code,
        )
    except (ValueError, OSError) as error:
        raise ConfigError(f"vLLM cannot read this model: {reason(error)}") from error


def tokenizer_mode(card: ModelCard) -> str:
    """vLLM tells Mistral's format by the weights' names, and those may not be here yet."""
    folder = Path(card.tokenizer_dir)
    only_mistrals = not (folder / "tokenizer.json").exists() and find_mistral_tokenizer(folder)
    return "mistral" if card.tokenizer_mode == "auto" and only_mistrals else card.tokenizer_mode


def reason(error: Exception) -> str:
    """Without the dump of all arguments that pydantic appends."""
    if callable(details := getattr(error, "errors", None)):
        return "; ".join(
            ": ".join([*map(str, item["loc"]), item["msg"].removeprefix("Value error, ")])
            for item in details()
        )
    return str(error)
