"""The choice of a model's preprocessor, postprocessor and output parsers.

Each processor is dyn's built-in one if that supports the model, and otherwise the engine's. The
user can force either, or supply their own.
"""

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
from dyn_cli.ipc.control import LogMessage
from dyn_cli.processing.model_support import ModelSupport
from dyn_cli.processing.parsers import formats
from dyn_cli.processing.parsers.reasoning import HarmonyFormat

_PREPROCESSOR_LABEL = "Preprocessor (chat template and tokenizer)"
_POSTPROCESSOR_LABEL = "Postprocessor (detokenizer and output parsers)"
_SUPPORTED = "it handles this model"  # the `reason` in /dyn/status for the usual case


@dataclass(frozen=True, slots=True)
class ProcessorPlan:
    """The chosen processors, with the messages that explain the choice to the user."""

    card: ModelCard
    """The model's card, with its parsers filled in."""
    preprocessor: ProcessorChoice
    postprocessor: ProcessorChoice
    messages: Sequence[LogMessage]


def choose_processors(
    card: ModelCard,
    support: ModelSupport,
    settings: ProcessingSettings,
    backend: Backend,
    engine_problem: str | None = None,
) -> ProcessorPlan:
    """Choose both processors. `engine_problem` says why the engine's own cannot run, if so."""
    card = replace(
        card,
        tool_parser=_resolve_parser(settings.tool_parser, support.tool_parser),
        reasoning_parser=_resolve_parser(settings.reasoning_parser, support.reasoning_parser),
        parser_plugins=_resolve_parser_plugins(settings, backend),
    )
    parser_problem = None if settings.post.factory else _find_parser_problem(card, backend)
    tokenizer_problem, template_problem = support.tokenizer_problem, support.template_problem
    pre = _choose_processor("preprocessor", settings.pre, tokenizer_problem or template_problem)
    post = _choose_processor("postprocessor", settings.post, tokenizer_problem or parser_problem)
    if engine_problem and pre.reason == template_problem and not card.chat_templates:
        pre = ProcessorChoice("dyn", f"{pre.reason}, so only completions work")
    for name, choice in (("preprocessor", pre), ("postprocessor", post)):
        if engine_problem and choice.code == "engine":
            raise ConfigError(
                f"The engine's own {name} is needed, because {choice.reason}. {engine_problem}"
            )
    _check_harmony_parsers(card)
    messages = [
        LogMessage(_describe_choice(_PREPROCESSOR_LABEL, pre, backend), "info"),
        LogMessage(_describe_choice(_POSTPROCESSOR_LABEL, post, backend), "info"),
        *_describe_parsers(card, support, pre),
    ]
    if settings.helpers > 1 and pre.code == "dyn":
        text = (
            "--dyn-preprocessor-helpers has no effect, because the built-in preprocessor runs "
            "inside the frontend."
        )
        messages.append(LogMessage(text, "info"))
    return ProcessorPlan(card, pre, post, messages)


def _resolve_parser(given: str, detected: str | None) -> str | None:
    return {"auto": detected, "none": None}.get(given, given)


def _resolve_parser_plugins(settings: ProcessingSettings, backend: Backend) -> dict[str, str]:
    """Check the vLLM parser plug-ins that the user gave, and return them by flag."""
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
                f"{flag}: the file {expand_user_path(plugin).absolute()} does not exist. Download "
                "it from the model's repository, or correct the path."
            )
    return plugins


def _choose_processor(
    name: str, settings: ProcessorSettings, builtin_problem: str | None
) -> ProcessorChoice:
    """Choose one processor. `builtin_problem` says why dyn's own cannot serve the model, if so."""
    if settings.factory:
        return ProcessorChoice("user", f"--dyn-{name} is set", settings.factory)
    if settings.engine:
        return ProcessorChoice("engine", f"--dyn-backend-{name} is set")
    if builtin_problem is None:
        return ProcessorChoice("dyn", _SUPPORTED)
    if settings.engine is False:
        raise ConfigError(
            f"dyn's built-in {name} cannot be used: {builtin_problem}. Remove "
            f"--no-dyn-backend-{name} to use the engine's {name} instead."
        )
    return ProcessorChoice("engine", builtin_problem)


def _find_parser_problem(card: ModelCard, backend: Backend) -> str | None:
    """Return why the parsers need the engine's postprocessor. Raise if the backend has none."""
    if card.parser_plugins:  # a plug-in may also replace a parser whose name dyn knows
        return f"{min(card.parser_plugins)} is set"
    for flag, name, get_format, known_formats in (
        ("--tool-call-parser", card.tool_parser, formats.get_tool_format, formats.TOOL_FORMATS),
        (
            "--reasoning-parser",
            card.reasoning_parser,
            formats.get_reasoning_format,
            formats.REASONING_FORMATS,
        ),
    ):
        if name is None or get_format(name):
            continue
        if backend.postprocessor:
            return f"{flag} {name} is not one of dyn's"
        names = [known.names[0] for known in known_formats]
        similar = difflib.get_close_matches(name, names, 1)
        fix = f"Did you mean {similar[0]}?" if similar else f"Use one of {', '.join(names)}."
        raise ConfigError(f"{flag}: the {backend.name} backend has no parser {name!r}. {fix}")
    return None


def _check_harmony_parsers(card: ModelCard) -> None:
    tool_format = formats.get_tool_format(card.tool_parser)
    reasoning_format = formats.get_reasoning_format(card.reasoning_parser)
    if isinstance(tool_format, HarmonyFormat) and not isinstance(reasoning_format, HarmonyFormat):
        raise ConfigError(
            "gpt-oss writes tool calls and reasoning in the same channels, so its tool-call parser "
            "needs --reasoning-parser gpt-oss. Pass that, or --tool-call-parser none."
        )


def _describe_choice(label: str, choice: ProcessorChoice, backend: Backend) -> str:
    owners = {"dyn": "built-in", "engine": f"provided by the {backend.name} backend"}
    owner = owners.get(choice.code, choice.factory)
    if choice.reason == _SUPPORTED:
        return f"{label}: {owner}."
    return f"{label}: {owner}, because {choice.reason}."


def _describe_parsers(
    card: ModelCard, support: ModelSupport, preprocessor: ProcessorChoice
) -> Iterator[LogMessage]:
    """Name the parsers, and warn if the chat template does not fit them."""
    if card.tool_parser or card.reasoning_parser:
        tools, reasoning = card.tool_parser or "none", card.reasoning_parser or "none"
        yield LogMessage(f"Tool-call parser: {tools}. Reasoning parser: {reasoning}.", "info")
    template_format = formats.get_tool_format(support.tool_parser)
    parser_format = formats.get_tool_format(card.tool_parser)
    if template_format and parser_format and template_format is not parser_format:
        yield LogMessage(
            f"The chat template writes tool calls in the {support.tool_parser} format, but "
            f"--tool-call-parser is {card.tool_parser}. Tool calls may not be recognized.",
            "warning",
        )
    if card.tool_parser and support.template_losses and preprocessor.code != "user":
        yield LogMessage(
            f"The chat template leaves out {' and '.join(support.template_losses)}. Pass another "
            "template with --chat-template.",
            "warning",
        )
