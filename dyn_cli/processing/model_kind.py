"""Tells from a model's config whether it does more than, or other than, generating text."""

import json
import re
from contextlib import suppress
from pathlib import Path

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import NOT_GENERATIVE
from dyn_cli.core.model_card import ModelCard
from dyn_cli.processing.model_files import read_config

# A name that ends in plain `Model` says too little: ChatGLMModel generates text.
_OTHER_TASKS = {
    "an embedding model": r"(Bert|BERT|Roberta|MPNet|CLIP|Siglip2?|Embedding)Model$|ForMaskedLM$",
    "a classification or reranking model": r"For(Sequence|Token)Classification$|ForRanking$",
    "a reward model": r"RewardModel$",
    "a speech recognition model": r"^Whisper|ForCTC$",
}
_OTHER_INPUTS = {
    "images": ("vision_config", "vision_encoder", "image_token_id", "image_token_index"),
    "audio": ("audio_config", "audio_token_id", "audio_token_index", "sound_config"),
}


def check_generates_text(card: ModelCard) -> None:
    for architecture in read_config(Path(card.model_dir)).get("architectures") or ():
        for kind, pattern in _OTHER_TASKS.items():
            if re.search(pattern, str(architecture)):
                raise ConfigError(
                    f"{card.name} is {kind} ({architecture}). {NOT_GENERATIVE} Serve it with the "
                    "engine's own server."
                )


def describe_unserved_abilities(card: ModelCard) -> list[str]:
    """Return a warning for each thing that the model is made for and that dyn cannot serve."""
    folder, warnings = Path(card.model_dir), []
    config = read_config(folder)
    config |= config.get("thinker_config") or {}  # where Qwen's Omni models keep their encoders
    inputs = [kind for kind, keys in _OTHER_INPUTS.items() if any(map(config.get, keys))]
    if inputs:
        kinds = " and ".join(inputs)
        warnings.append(
            f"{card.name} also takes {kinds}, but dyn serves only text so far. A request "
            f"with {kinds} gets HTTP 400."
        )
    if _has_pooling_module(folder):
        warnings.append(f"{card.name} is an embedding model, by its modules.json. {NOT_GENERATIVE}")
    return warnings


def _has_pooling_module(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError, KeyError):
        modules = json.loads((folder / "modules.json").read_bytes())
        return any("Pooling" in module["type"] for module in modules)
    return False
