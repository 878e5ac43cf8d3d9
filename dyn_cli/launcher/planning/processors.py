"""The choice of a model's preprocessor and postprocessor.

Each processor is dyn's built-in one if that supports the model, and otherwise the engine's. The
user can force either, or supply their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from dyn_cli.config.settings import ProcessingSettings, ProcessorSettings
from dyn_cli.core.backend import Backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.paths import expand_user_path
from dyn_cli.core.processing import ProcessorChoice
from dyn_cli.ipc.control import LogMessage
from dyn_cli.launcher.planning.parsers import (
    check_harmony_parsers,
    choose_parsers,
    describe_parsers,
    find_parser_problem,
)
from dyn_cli.processing.model_support import ModelSupport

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
    card, substitutions = choose_parsers(card, support.format, settings, backend)
    card = replace(
        card,
        parser_plugins=_resolve_parser_plugins(settings, backend),
        media=support.media,
        pooling=replace(card.pooling, pair=support.pair),
    )
    parser_problem = None if settings.post.factory else find_parser_problem(card, backend)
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
    check_harmony_parsers(card)
    messages = [
        LogMessage(_describe_choice(_PREPROCESSOR_LABEL, pre, backend), "info"),
        LogMessage(_describe_choice(_POSTPROCESSOR_LABEL, post, backend), "info"),
        *substitutions,
        *(describe_parsers(card, support, settings, backend) if card.task == "generate" else ()),
    ]
    if settings.helpers > 1 and pre.code == "dyn":
        text = (
            "--dyn-preprocessor-helpers has no effect, because the built-in preprocessor runs "
            "inside the frontend."
        )
        messages.append(LogMessage(text, "info"))
    return ProcessorPlan(card, pre, post, messages)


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


def _describe_choice(label: str, choice: ProcessorChoice, backend: Backend) -> str:
    owners = {"dyn": "built-in", "engine": f"provided by the {backend.name} backend"}
    owner = owners.get(choice.code, choice.factory)
    if choice.reason == _SUPPORTED:
        return f"{label}: {owner}."
    return f"{label}: {owner}, because {choice.reason}."
