"""Inspects a model before launch, to find out whether dyn's own processors can serve it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenizers import Tokenizer

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.media import MediaKind, MediaPlaceholder
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import PairTemplate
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
from dyn_cli.processing.media_placeholders import find_media_placeholders
from dyn_cli.processing.model_files import read_tokenizer_config
from dyn_cli.processing.tokenizer.loading import load_tokenizer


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
    media: dict[MediaKind, MediaPlaceholder] = field(default_factory=dict)
    pair: PairTemplate | None = None


def inspect_model_support(card: ModelCard) -> ModelSupport:
    """Load the model's tokenizer and chat template, and report what dyn can do with them."""
    stop_tokens, tokenizer_problem = {card.special_tokens.get("eos_token", "")}, None
    try:
        stop_tokens |= _load_stop_tokens(card)
    except ConfigError as error:
        tokenizer_problem = str(error)
    declared, declaration_problem = _read_declared_format(card)
    support = ModelSupport(
        tokenizer_problem=tokenizer_problem,
        declaration_problem=declaration_problem,
        pair=None if tokenizer_problem else _read_pair_template(load_tokenizer(card)),
    )
    if card.task != "generate" and not card.chat_templates:
        return support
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
        media={}
        if tokenizer_problem
        else find_media_placeholders(card, default, load_tokenizer(card)),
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


def _read_pair_template(tokenizer: Tokenizer) -> PairTemplate | None:
    """Encode a pair of texts, to see which special tokens and segment ids it gets."""
    first, second = (tokenizer.encode(text, add_special_tokens=False).ids for text in "ab")
    try:
        pair = tokenizer.encode("a", "b")
        start = pair.ids.index(first[0])
        second_start = pair.ids.index(second[0], start + len(first))
    except (IndexError, TypeError, ValueError):
        return None
    end = start + len(first)
    return PairTemplate(
        before=tuple(pair.ids[:start]),
        between=tuple(pair.ids[end:second_start]),
        after=tuple(pair.ids[second_start + len(second) :]),
        second_segment_offset=pair.type_ids.index(1) - end if 1 in pair.type_ids else None,
    )
