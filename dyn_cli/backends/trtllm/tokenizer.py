"""Loads TensorRT-LLM's tokenizer. dyn's `--tokenizer-mode` selects its `custom_tokenizer`."""

import pkgutil
from typing import Any

from tensorrt_llm.llmapi import llm_args
from tensorrt_llm.llmapi.tokenizer import tokenizer_factory

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard

_PLAIN_MODES = ("auto", "hf", "slow")
# TensorRT-LLM 1.2 keeps its aliases inside a validator, where they cannot be imported.
_ALIASES_OF_1_2 = {"deepseek_v32": "tensorrt_llm.tokenizer.deepseek_v32.DeepseekV32Tokenizer"}


def build_tokenizer_options(card: ModelCard) -> dict[str, str]:
    """Return the keyword arguments that make `LLM` load the same tokenizer as dyn."""
    options = {} if card.tokenizer_dir == card.model_dir else {"tokenizer": card.tokenizer_dir}
    if _resolve_custom_class(card):
        options["custom_tokenizer"] = card.tokenizer_mode
    elif card.tokenizer_mode == "slow":
        options["tokenizer_mode"] = "slow"
    return options


def load_tokenizer(card: ModelCard) -> Any:
    """Return the engine's tokenizer wrapper, whose `tokenizer` is the one from transformers."""
    # Always pass `trust_remote_code`, because the engine's default is to trust.
    directory, trust = card.tokenizer_dir, card.trust_remote_code
    custom = _resolve_custom_class(card)
    try:
        if custom:
            return pkgutil.resolve_name(custom).from_pretrained(directory, trust_remote_code=trust)
        is_fast = card.tokenizer_mode != "slow"
        return tokenizer_factory(directory, trust_remote_code=trust, use_fast=is_fast)
    except Exception as error:  # transformers' many loaders raise many types of error
        raise ConfigError(
            f"TensorRT-LLM cannot load the tokenizer in {directory}: {error}"
        ) from error


def _resolve_custom_class(card: ModelCard) -> str | None:
    """Return the dotted path of the tokenizer class that the mode names, if it names one."""
    mode, aliases = card.tokenizer_mode, getattr(llm_args, "TOKENIZER_ALIASES", _ALIASES_OF_1_2)
    if mode in _PLAIN_MODES:
        return None
    if mode not in aliases and "." not in mode:
        raise ConfigError(
            f"TensorRT-LLM has no --tokenizer-mode {mode}. Use one of "
            f"{', '.join([*_PLAIN_MODES, *aliases])}, or the dotted path of a class."
        )
    return str(aliases.get(mode, mode))
