"""The choice of a model's tool-call parser and reasoning parser, and the messages about it."""

import difflib
from collections.abc import Iterator

from msgspec.structs import replace

from dyn_cli.config.settings import ProcessingSettings
from dyn_cli.core.backend import Backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.output_format import DERIVED_PARSER
from dyn_cli.ipc.control import LogMessage
from dyn_cli.processing.derivation.selection import DetectedFormat
from dyn_cli.processing.model_support import ModelSupport
from dyn_cli.processing.parsers import formats
from dyn_cli.processing.parsers.reasoning import HarmonyFormat

# The parsers of vLLM and SGLang that dyn has no format of the same name for, with `_` for `-`.
_ENGINE_PARSER_NAMES = frozenset(
    """
    apertus apertus2509 beam cohere_command3 cohere_command4 deepseek_v32 deepseek_v4 deepseek_v41
    deepseekv32 deepseekv4 deepseekv41 dots ergo ernie45 ernie55 flint functiongemma gemma4
    gigachat3 gigachat35 gigachat4 granite granite4 granite_20b_fc granite_thinking_parser
    granite_toolcall_parser hf holo2 hunyuan hunyuan_a13b hy_v3 hy_v4 inkling inkling2 internlm
    interns1 iquest_q1 k2_horizon kimi kimi_k2 kimi_k3 lfm2 ling3 longcat mimo minicpm5 minicpmv
    minimax minimax_append_think minimax_m2 minimax_m2_append_think minimax_m3 muse muse_glimmer
    musespark nanbeige nemotron_3 nemotron_v3 olmo3 phi4_mini_json plamo3 poolside_v1 qwen4
    response_template ripple seed_oss spark25 step3 step3p5 step5 trinity xing4_0 xlam zaya zaya_xml
    zyphra_xml
    """.split()  # noqa: SIM905
)


def choose_parsers(
    card: ModelCard, detected: DetectedFormat, settings: ProcessingSettings, backend: Backend
) -> tuple[ModelCard, list[LogMessage]]:
    """Return the card with its parsers and output format, and a message for each substitution."""
    messages = []

    def resolve(flag: str, given: str, found: str | None, markup: object) -> str | None:
        if given == DERIVED_PARSER and not markup:
            raise ConfigError(
                f"{flag} {given}: dyn cannot derive a format from this model's chat template. "
                "Name a parser, or pass another template with --chat-template."
            )
        has_own_parsers = backend.postprocessor or settings.post.factory
        if found and not has_own_parsers and given.replace("-", "_") in _ENGINE_PARSER_NAMES:
            text = (
                f"{flag} {given} names an engine's parser, which the {backend.name} backend lacks. "
                "dyn reads the format of the chat template instead."
            )
            messages.append(LogMessage(text, "info"))
            return found
        return {"auto": found, "none": None}.get(given, given)

    markup = detected.markup
    card = replace(
        card,
        output_format=markup,
        tool_parser=resolve(
            "--tool-call-parser", settings.tool_parser, detected.tool_parser, markup.calls
        ),
        reasoning_parser=resolve(
            "--reasoning-parser",
            settings.reasoning_parser,
            detected.reasoning_parser,
            markup.reasoning,
        ),
    )
    return card, messages


def find_parser_problem(card: ModelCard, backend: Backend) -> str | None:
    """Return why the parsers need the engine's postprocessor. Raise if the backend has none."""
    if card.parser_plugins:  # a plug-in may also replace a parser whose name dyn knows
        return f"{min(card.parser_plugins)} is set"
    for flag, name, own_format, known_formats in (
        (
            "--tool-call-parser",
            card.tool_parser,
            formats.resolve_tool_format(card),
            formats.TOOL_FORMATS,
        ),
        (
            "--reasoning-parser",
            card.reasoning_parser,
            formats.resolve_reasoning_format(card),
            formats.REASONING_FORMATS,
        ),
    ):
        if name is None or own_format:
            continue
        if backend.postprocessor:
            return f"{flag} {name} is not one of dyn's"
        names = [known.names[0] for known in known_formats]
        similar = difflib.get_close_matches(name, names, 1)
        fix = f"Did you mean {similar[0]}?" if similar else f"Use one of {', '.join(names)}."
        raise ConfigError(f"{flag}: the {backend.name} backend has no parser {name!r}. {fix}")
    return None


def check_harmony_parsers(card: ModelCard) -> None:
    tool_format = formats.get_tool_format(card.tool_parser)
    reasoning_format = formats.get_reasoning_format(card.reasoning_parser)
    if isinstance(tool_format, HarmonyFormat) and not isinstance(reasoning_format, HarmonyFormat):
        raise ConfigError(
            "gpt-oss writes tool calls and reasoning in the same channels, so its tool-call parser "
            "needs --reasoning-parser gpt-oss. Pass that, or --tool-call-parser none."
        )


def describe_parsers(
    card: ModelCard, support: ModelSupport, settings: ProcessingSettings, backend: Backend
) -> Iterator[LogMessage]:
    """Name the parsers, and warn if the model's files do not fit them."""
    if card.tool_parser or card.reasoning_parser:
        tools, reasoning = (
            "derived from the model's files" if name == DERIVED_PARSER else name or "none"
            for name in (card.tool_parser, card.reasoning_parser)
        )
        yield LogMessage(f"Tool-call parser: {tools}. Reasoning parser: {reasoning}.", "info")
    for warning in _list_warnings(card, support, settings, backend):
        yield LogMessage(warning, "warning")


def _list_warnings(
    card: ModelCard, support: ModelSupport, settings: ProcessingSettings, backend: Backend
) -> Iterator[str]:
    detected, parser_format = support.format, formats.get_tool_format(card.tool_parser)
    if support.declaration_problem:
        yield (
            "The response_template in the model's tokenizer_config.json is not used, because "
            f"{support.declaration_problem}."
        )
    takeover = "To use the engine's parser, pass its name with --tool-call-parser"
    takeover += "." if backend.postprocessor else " and choose --backend vllm or sglang."
    is_detected = settings.tool_parser == "auto" and not settings.post.factory
    if is_detected and detected.failed_checks and not card.tool_parser:
        yield (
            "dyn cannot read back the tool calls that the chat template writes, so requests with "
            f"tools get HTTP 400. {takeover}"
        )
    elif detected.failed_checks and card.tool_parser == DERIVED_PARSER:
        yield (
            "The derived tool-call parser does not read back all that the chat template writes. "
            f"It fails on {' and on '.join(detected.failed_checks)}. {takeover}"
        )
    if parser_format and detected.tool_parser not in (None, parser_format.names[0]):
        name = (
            "another" if detected.tool_parser == DERIVED_PARSER else f"the {detected.tool_parser}"
        )
        yield (
            f"The chat template writes tool calls in {name} format, but --tool-call-parser is "
            f"{card.tool_parser}. Tool calls may not be recognized."
        )
    if card.tool_parser and support.template_losses and not settings.pre.factory:
        yield (
            f"The chat template leaves out {' and '.join(support.template_losses)}. Pass another "
            "template with --chat-template."
        )
