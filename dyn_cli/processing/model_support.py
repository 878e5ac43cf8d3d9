"""Finds out how far dyn's own processing can take a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.processing.chat.capabilities import losses, say
from dyn_cli.processing.chat.detection import detect_reasoning_parser, detect_tool_parser
from dyn_cli.processing.chat.normalize import normalize_tools
from dyn_cli.processing.chat.renderer import ChatRenderer, ShapedTemplate
from dyn_cli.processing.chat.template import TemplateRefusal, compile_template
from dyn_cli.processing.tokenizer.loading import load_tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSupport:
    tokenizer_problem: str | None = None
    template_problem: str | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    template_losses: Sequence[str] = ()


def inspect_model_support(card: ModelCard) -> ModelSupport:
    tokenizer_problem = _tokenizer_problem(card)
    try:
        renderer = ChatRenderer(card, compile_template)
        if not (renderer.default and renderer.for_tools):
            raise ConfigError("the model has no chat template")
        _try_out(renderer.default)
    except ConfigError as error:
        return ModelSupport(tokenizer_problem=tokenizer_problem, template_problem=str(error))
    return ModelSupport(
        tokenizer_problem=tokenizer_problem,
        tool_parser=detect_tool_parser(renderer.for_tools),
        reasoning_parser=detect_reasoning_parser(renderer.default),
        template_losses=losses(renderer.for_tools.render, renderer.for_tools.shape),
    )


def _tokenizer_problem(card: ModelCard) -> str | None:
    if card.tokenizer_mode not in ("auto", "hf"):
        return f"only the engine knows the tokenizer mode {card.tokenizer_mode}"
    if card.has_tokenizer_code and card.trust_remote_code:
        return "the model has tokenizer code of its own"
    try:
        load_tokenizer(card)
    except ConfigError as error:
        return str(error)
    return None


def _try_out(template: ShapedTemplate) -> None:
    try:
        template.render([say("user", "Hello")], normalize_tools([], template.shape), True)
    except TemplateRefusal:
        pass  # it runs, and wants more than this
    except InvalidRequest as error:
        raise ConfigError(f"the chat template fails: {error.__cause__}") from error
