"""Decides whose code does pre- and postprocessing, and with which parsers."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from dyn_cli.config.settings import ProcessingSettings, ProcessorSettings
from dyn_cli.core.backend import Backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.paths import expand_user_path
from dyn_cli.core.processing import ProcessorChoice
from dyn_cli.processing.model_support import ModelSupport
from dyn_cli.processing.parsers import formats
from dyn_cli.processing.parsers.reasoning import HarmonyFormat


@dataclass(frozen=True, slots=True)
class Stages:
    card: ModelCard
    """With its parsers."""
    preprocessor: ProcessorChoice
    postprocessor: ProcessorChoice
    notices: Sequence[str]


def choose_stages(
    card: ModelCard,
    found: ModelSupport,
    settings: ProcessingSettings,
    backend: Backend,
    engine_problem: str | None = None,
) -> Stages:
    """`engine_problem` says why the engine's own processors cannot run."""
    card = replace(
        card,
        tool_parser=_parser(settings.tool_parser, found.tool_parser),
        reasoning_parser=_parser(settings.reasoning_parser, found.reasoning_parser),
        parser_plugins=_parser_plugins(settings, backend),
    )
    foreign = None if settings.post.factory else _foreign_parser(card, backend)
    pre = _choose("preprocessor", settings.pre, found.tokenizer_problem or found.template_problem)
    post = _choose("postprocessor", settings.post, found.tokenizer_problem or foreign)
    if engine_problem and pre.reason == found.template_problem and not card.chat_templates:
        pre = ProcessorChoice("dyn", f"{pre.reason}, so only completions work")
    for stage in (pre, post):
        if engine_problem and stage.code == "engine":
            raise ConfigError(f"The engine's own code is needed: {stage.reason}. {engine_problem}")
    if isinstance(formats.get_tool_format(card.tool_parser), HarmonyFormat) and not isinstance(
        formats.get_reasoning_format(card.reasoning_parser), HarmonyFormat
    ):
        raise ConfigError(
            "gpt-oss writes calls and reasoning in the same channels, so its tool-call parser "
            "needs --reasoning-parser gpt-oss. Pass that, or --tool-call-parser none."
        )
    notices = list(_notices(card, found, pre, post, backend))
    if settings.helpers > 1 and pre.code == "dyn":
        notices.append("--dyn-preprocessor-helpers is not needed: dyn's own runs in the frontend.")
    return Stages(card, pre, post, notices)


def _parser(given: str, detected: str | None) -> str | None:
    return {"auto": detected, "none": None}.get(given, given)


def _parser_plugins(settings: ProcessingSettings, backend: Backend) -> dict[str, str]:
    given = {
        "--tool-parser-plugin": settings.tool_parser_plugin,
        "--reasoning-parser-plugin": settings.reasoning_parser_plugin,
    }
    plugins = {flag: plugin for flag, plugin in given.items() if plugin}
    for flag, plugin in plugins.items():
        if not backend.loads_parser_plugins or settings.post.factory:
            raise ConfigError(
                f"{flag} loads parsers into vLLM's own postprocessor, which this launch does not "
                "use. Pass --backend vllm without --dyn-postprocessor, or remove the flag."
            )
        if plugin.endswith(".py") and not expand_user_path(plugin).is_file():
            raise ConfigError(
                f"{flag}: the file {expand_user_path(plugin).absolute()} does not exist. Download it "
                "from the model's repository, or correct the path."
            )
    return plugins


def _choose(name: str, settings: ProcessorSettings, problem: str | None) -> ProcessorChoice:
    if settings.factory:
        return ProcessorChoice("user", f"--dyn-{name} is set", settings.factory)
    if settings.engine:
        return ProcessorChoice("engine", f"--dyn-backend-{name} is set")
    if problem is None:
        return ProcessorChoice("dyn", "it handles this model")
    if settings.engine is False:
        raise ConfigError(
            f"dyn's own {name} cannot be used: {problem}. Leave out --no-dyn-backend-{name} to "
            "use the engine's."
        )
    return ProcessorChoice("engine", problem)


def _foreign_parser(card: ModelCard, backend: Backend) -> str | None:
    if card.parser_plugins:  # a plugin may also replace a parser whose name dyn knows
        return f"{min(card.parser_plugins)} is set"
    for flag, name, find, known in (
        ("--tool-call-parser", card.tool_parser, formats.get_tool_format, formats.TOOL_FORMATS),
        (
            "--reasoning-parser",
            card.reasoning_parser,
            formats.get_reasoning_format,
            formats.REASONING_FORMATS,
        ),
    ):
        if name is None or find(name):
            continue
        if backend.postprocessor:
            return f"{flag} {name} is not one of dyn's"
        names = [fmt.names[0] for fmt in known]
        near = difflib.get_close_matches(name, names, 1)
        fix = f"Did you mean {near[0]}?" if near else f"Use one of {', '.join(names)}."
        raise ConfigError(f"{flag}: the {backend.name} backend has no parser {name!r}. {fix}")
    return None


def _notices(
    card: ModelCard,
    found: ModelSupport,
    pre: ProcessorChoice,
    post: ProcessorChoice,
    backend: Backend,
) -> Iterator[str]:
    for name, stage in (("Preprocessor", pre), ("Postprocessor", post)):
        owner = {"dyn": "dyn's", "engine": f"the {backend.name} backend's"}.get(stage.code)
        yield f"{name}: {owner or stage.factory}, because {stage.reason}."
    if card.tool_parser or card.reasoning_parser:
        tools, reasoning = card.tool_parser or "none", card.reasoning_parser or "none"
        yield f"Tool-call parser: {tools}. Reasoning parser: {reasoning}."
    written, read = map(formats.get_tool_format, (found.tool_parser, card.tool_parser))
    if written and read and written is not read:
        yield f"Warning: the chat template's calls are {found.tool_parser}, not {card.tool_parser}."
    if card.tool_parser and found.template_losses and pre.code != "user":
        yield (
            f"Warning: the chat template leaves out {' and '.join(found.template_losses)}. "
            "--chat-template sets another."
        )
