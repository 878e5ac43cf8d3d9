"""Inspects a model before launch: what kind of model it is, and whether dyn can process it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.features import NOT_GENERATIVE
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.output_format import OutputFormat
from dyn_cli.processing.chat.capabilities import find_template_losses, make_message
from dyn_cli.processing.chat.normalize import normalize_tools
from dyn_cli.processing.chat.renderer import ChatRenderer, ChatTemplate
from dyn_cli.processing.chat.sandbox import TemplateRejection
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.derivation.declared import UnsupportedDeclaration, convert_declaration
from dyn_cli.processing.derivation.selection import (
    DetectedFormat,
    accept_declared_format,
    detect_format,
)
from dyn_cli.processing.model_files import read_config, read_tokenizer_config
from dyn_cli.processing.tokenizer.loading import load_tokenizer

# Patterns for the `architectures` of models that do not generate text. A name that just ends in
# `Model` proves nothing: ChatGLMModel generates text.
_NON_GENERATIVE_ARCHITECTURES = {
    "an embedding model": r"(Bert|BERT|Roberta|MPNet|CLIP|Siglip2?|Embedding)Model$|ForMaskedLM$",
    "a classification or reranking model": r"For(Sequence|Token)Classification$|ForRanking$",
    "a reward model": r"RewardModel$",
    "a speech recognition model": r"^Whisper|ForCTC$",
}
_CONFIG_KEYS_BY_MODALITY = {
    "images": ("vision_config", "vision_encoder", "image_token_id", "image_token_index"),
    "audio": ("audio_config", "audio_token_id", "audio_token_index", "sound_config"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSupport:
    """The result of testing dyn's own pre- and postprocessor on a model."""

    tokenizer_problem: str | None = None
    """Why dyn cannot use the tokenizer, as a clause that can follow "because"."""
    template_problem: str | None = None
    """Why dyn cannot use the chat template, as a clause that can follow "because"."""
    declaration_problem: str | None = None
    """Why dyn cannot use the model's `response_template`, as a clause that can follow "because"."""
    format: DetectedFormat = field(default_factory=DetectedFormat)
    template_losses: Sequence[str] = ()
    """The parts of a conversation with tools that the chat template leaves out."""


def inspect_model_support(card: ModelCard) -> ModelSupport:
    """Load the model's tokenizer and chat template, and report what dyn can do with them."""
    stop_tokens, tokenizer_problem = {card.special_tokens.get("eos_token", "")}, None
    try:
        stop_tokens |= _load_stop_tokens(card)
    except ConfigError as error:
        tokenizer_problem = str(error)
    declared, declaration_problem = _read_declared_format(card)
    support = ModelSupport(
        tokenizer_problem=tokenizer_problem, declaration_problem=declaration_problem
    )
    try:
        renderer = ChatRenderer(card, compile_template)
        default, for_tools = renderer.default_template, renderer.tool_template
        if not (default and for_tools):
            raise ConfigError("the model has no chat template")
        _check_template_runs(default)
    except ConfigError as error:
        return replace(
            support, template_problem=str(error), format=accept_declared_format(declared)
        )
    return replace(
        support,
        format=detect_format(renderer, for_tools, stop_tokens, declared),
        template_losses=find_template_losses(for_tools.render_messages, for_tools.capabilities),
    )


def _load_stop_tokens(card: ModelCard) -> set[str]:
    """Return the end-of-sequence tokens, or raise `ConfigError` if dyn cannot use the tokenizer."""
    if card.tokenizer_mode not in ("auto", "hf"):
        raise ConfigError(f"only the engine knows the tokenizer mode {card.tokenizer_mode}")
    if card.has_tokenizer_code and card.trust_remote_code:
        raise ConfigError("the model has tokenizer code of its own")
    tokenizer = load_tokenizer(card)
    return {tokenizer.id_to_token(token_id) or "" for token_id in card.eos_token_ids}


def _read_declared_format(card: ModelCard) -> tuple[OutputFormat, str | None]:
    """Return the format of the model's `response_template`, or why it cannot be used."""
    declaration = read_tokenizer_config(Path(card.tokenizer_dir)).get("response_template")
    try:
        return convert_declaration(declaration) if declaration else OutputFormat(), None
    except UnsupportedDeclaration as error:
        return OutputFormat(), str(error)


def _check_template_runs(template: ChatTemplate) -> None:
    tools = normalize_tools([], template.capabilities)
    try:
        template.render_messages([make_message("user", "Hello")], tools, True)
    except TemplateRejection:
        pass  # The template works. It only demands more than this minimal conversation.
    except InvalidRequest as error:
        raise ConfigError(f"the chat template fails: {error.__cause__}") from error


def check_generates_text(card: ModelCard) -> None:
    """Raise `ConfigError` if the model's architecture is made for a task other than generation."""
    for architecture in read_config(Path(card.model_dir)).get("architectures") or ():
        for kind, pattern in _NON_GENERATIVE_ARCHITECTURES.items():
            if re.search(pattern, str(architecture)):
                raise ConfigError(
                    f"{card.name} is {kind} ({architecture}). {NOT_GENERATIVE} Serve it with the "
                    "engine's own server."
                )


def describe_unserved_abilities(card: ModelCard) -> list[str]:
    """Return a warning for each thing that the model is made for and that dyn cannot serve."""
    model_dir, warnings = Path(card.model_dir), []
    config = read_config(model_dir)
    config |= config.get("thinker_config") or {}  # Qwen's Omni models keep their encoders there.
    modalities = " and ".join(
        name for name, keys in _CONFIG_KEYS_BY_MODALITY.items() if any(map(config.get, keys))
    )
    if modalities:
        warnings.append(
            f"{card.name} also takes {modalities}, but dyn serves only text so far. A request "
            f"with {modalities} gets HTTP 400."
        )
    if _has_pooling_module(model_dir):
        warnings.append(f"{card.name} is an embedding model, by its modules.json. {NOT_GENERATIVE}")
    return warnings


def _has_pooling_module(model_dir: Path) -> bool:
    """Return whether sentence-transformers' modules.json describes an embedding model."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        modules = json.loads((model_dir / "modules.json").read_bytes())
        return any("Pooling" in module["type"] for module in modules)
    return False
