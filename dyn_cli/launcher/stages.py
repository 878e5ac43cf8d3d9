"""Decides whose code does pre- and postprocessing, and with which parsers."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from dyn_cli.config.settings import ProcessingSettings, StageSettings
from dyn_cli.core.backend import Backend
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.processing import Stage
from dyn_cli.processing.parsing import formats
from dyn_cli.processing.survey import Survey


@dataclass(frozen=True, slots=True)
class Stages:
    card: ModelCard
    """With its parsers."""
    preprocessor: Stage
    postprocessor: Stage
    notices: Sequence[str]


def choose_stages(
    card: ModelCard,
    found: Survey,
    settings: ProcessingSettings,
    backend: Backend,
    require_engine_code: Callable[[], None],
) -> Stages:
    """`require_engine_code` raises if the engine's processors are not installed."""
    card = replace(
        card,
        tool_parser=_parser(settings.tool_parser, found.tool_parser),
        reasoning_parser=_parser(settings.reasoning_parser, found.reasoning_parser),
    )
    foreign = None if settings.post.factory else _foreign_parser(card, backend)
    pre = _choose("preprocessor", settings.pre, found.tokenizer_problem or found.template_problem)
    post = _choose("postprocessor", settings.post, found.tokenizer_problem or foreign)
    if "engine" in (pre.code, post.code):
        try:
            require_engine_code()
        except ConfigError as error:
            only_lacks_a_template = not (card.chat_templates or found.tokenizer_problem)
            if settings.pre.engine or post.code == "engine" or not only_lacks_a_template:
                reason = (pre if pre.code == "engine" else post).reason
                raise ConfigError(f"The engine's own code is needed: {reason}. {error}") from error
            pre = Stage("dyn", f"{pre.reason}, so only completions work")
    return Stages(card, pre, post, list(_notices(card, found, pre, post, backend)))


def _parser(given: str, detected: str | None) -> str | None:
    return {"auto": detected, "none": None}.get(given, given)


def _choose(name: str, settings: StageSettings, problem: str | None) -> Stage:
    if settings.factory:
        return Stage("user", f"--dyn-{name} is set", settings.factory)
    if settings.engine:
        return Stage("engine", f"--dyn-backend-{name} is set")
    if problem is None:
        return Stage("dyn", "it handles this model")
    if settings.engine is False:
        raise ConfigError(
            f"dyn's own {name} cannot be used: {problem}. Leave out --no-dyn-backend-{name} to "
            "use the engine's."
        )
    return Stage("engine", problem)


def _foreign_parser(card: ModelCard, backend: Backend) -> str | None:
    for flag, name, find, known in (
        ("--tool-call-parser", card.tool_parser, formats.tool_format, formats.TOOL_FORMATS),
        (
            "--reasoning-parser",
            card.reasoning_parser,
            formats.reasoning_format,
            formats.REASONING_FORMATS,
        ),
    ):
        if name is None or find(name):
            continue
        if backend.has_parsers:
            return f"{flag} {name} is not one of dyn's"
        names = [fmt.names[0] for fmt in known]
        near = difflib.get_close_matches(name, names, 1)
        fix = f"Did you mean {near[0]}?" if near else f"Use one of {', '.join(names)}."
        raise ConfigError(f"{flag}: the {backend.name} backend has no parser {name!r}. {fix}")
    return None


def _notices(
    card: ModelCard, found: Survey, pre: Stage, post: Stage, backend: Backend
) -> Iterator[str]:
    for name, stage in (("Preprocessor", pre), ("Postprocessor", post)):
        owner = {"dyn": "dyn's", "engine": f"the {backend.name} backend's"}.get(stage.code)
        yield f"{name}: {owner or stage.factory}, because {stage.reason}."
    if card.tool_parser or card.reasoning_parser:
        tools, reasoning = card.tool_parser or "none", card.reasoning_parser or "none"
        yield f"Tool-call parser: {tools}. Reasoning parser: {reasoning}."
    if card.tool_parser and found.template_losses and pre.code != "user":
        yield (
            f"Warning: the chat template leaves out {' and '.join(found.template_losses)}. "
            "--chat-template sets another."
        )
