"""The tool-call and reasoning formats that have a name, and the formats of a served model.

The names are those that engines use for `--tool-call-parser` and `--reasoning-parser`. Any other
model's format is derived from its chat template, and stands on its model card.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass

from msgspec import Struct
from msgspec.structs import astuple, replace

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.output_format import (
    DERIVED_PARSER,
    NON_STRING_TYPES,
    ArgumentMarkup,
    CallMarkup,
    ContentMarkup,
    ValueMarkup,
)
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.writing import write_example


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """One model family's way of writing tool calls."""

    names: tuple[str, ...]
    """The format's names for `--tool-call-parser`: vLLM's first, then other engines'."""
    variants: tuple[CallMarkup, ...]
    """The markup of each version of the format. The parser reads them all."""


def _spell_as_deepseek(markup: str) -> str:
    """Spell DeepSeek's markers, which have full-width bars, and U+2581 in place of spaces."""
    return markup.replace("|", "\uff5c").replace("~", "\u2581")


JSON_CALLS = CallMarkup(
    before_arguments='{"name": "$name", "arguments": ', after_arguments="}", separator=", "
)
"""Calls as bare JSON objects."""
PYTHON_CALLS = CallMarkup(
    start="[",
    before_arguments="$name(",
    arguments=ArgumentMarkup(
        before_key="",
        values=(
            *(
                ValueMarkup(f"={quote}", quote, ("string",), "backslash")
                for quote in ('"', "'", '"""', "'''")
            ),
            ValueMarkup("=", "", NON_STRING_TYPES),
        ),
        separator=", ",
    ),
    after_arguments=")",
    separator=", ",
    end="]",
)
"""Calls as a Python list."""
_HERMES = CallMarkup(
    start_after_text="\n",
    before_arguments='<tool_call>\n{"name": "$name", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
)
_QWEN3_CODER = replace(
    _HERMES,
    before_arguments="<tool_call>\n<function=$name>",
    arguments=ArgumentMarkup(
        before_key="\n<parameter=", values=(ValueMarkup(">\n", "\n</parameter>"),)
    ),
    after_arguments="\n</function>\n</tool_call>",
)
_GLM = replace(
    _HERMES,
    before_arguments="<tool_call>$name",
    arguments=ArgumentMarkup(
        before_key="\n<arg_key>", values=(ValueMarkup("</arg_key>\n<arg_value>", "</arg_value>"),)
    ),
    after_arguments="\n</tool_call>",
)
_MISTRAL = (
    replace(JSON_CALLS, start="[TOOL_CALLS][", start_after_text="[TOOL_CALLS][", end="]"),
    CallMarkup(start_after_text="", before_arguments="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]"),
    CallMarkup(start_after_text="", before_arguments="[TOOL_CALLS]$name[ARGS]"),
)
_DEEPSEEK_V31 = CallMarkup(
    start=_spell_as_deepseek("<|tool~calls~begin|>"),
    start_after_text=_spell_as_deepseek("<|tool~calls~begin|>"),
    before_arguments=_spell_as_deepseek("<|tool~call~begin|>$name<|tool~sep|>"),
    after_arguments=_spell_as_deepseek("<|tool~call~end|>"),
    separator="\n",
    end=_spell_as_deepseek("<|tool~calls~end|>"),
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    before_arguments=_spell_as_deepseek("<|tool~call~begin|>function<|tool~sep|>$name\n```json\n"),
    after_arguments=_spell_as_deepseek("\n```<|tool~call~end|>"),
)
_LLAMA_JSON = CallMarkup(
    start_after_text="<|python_tag|>",
    before_arguments='{"name": "$name", "parameters": ',
    after_arguments="}",
    separator="; ",
)
_LLAMA_PYTHON = replace(
    PYTHON_CALLS,
    start="<|python_start|>[",
    start_after_text="<|python_start|>[",
    end="]<|python_end|>",
)

TOOL_FORMATS: tuple[ToolFormat | HarmonyFormat, ...] = (
    ToolFormat(("hermes", "qwen", "qwen25", "qwen3", "qwen3_json"), (_HERMES,)),
    ToolFormat(("qwen3_coder", "qwen3_xml"), (_QWEN3_CODER,)),
    ToolFormat(("glm45", "glm47", "glm", "glm4"), (_GLM,)),
    ToolFormat(("mistral",), _MISTRAL),
    ToolFormat(("deepseek_v3", "deepseekv3"), (_DEEPSEEK_V3,)),
    ToolFormat(("deepseek_v31", "deepseekv31"), (_DEEPSEEK_V31,)),
    ToolFormat(("llama3_json", "llama4_json", "llama3"), (_LLAMA_JSON,)),
    ToolFormat(("pythonic", "llama4_pythonic"), (PYTHON_CALLS, _LLAMA_PYTHON)),
    HarmonyFormat(names=("openai", "gpt_oss", "harmony")),
)

REASONING_FORMATS: tuple[ThinkTagFormat | HarmonyFormat, ...] = (
    ThinkTagFormat(
        names=("qwen3", "glm45", "glm47", "deepseek_v3", "think"), open="<think>", close="</think>"
    ),
    ThinkTagFormat(
        names=("deepseek_r1", "qwen3_thinking"), open="<think>", close="</think>", starts_open=True
    ),
    ThinkTagFormat(names=("mistral",), open="[THINK]", close="[/THINK]"),
    HarmonyFormat(names=("openai_gptoss", "gpt_oss", "harmony")),
)

_TOOLS_BY_NAME = {name: entry for entry in TOOL_FORMATS for name in entry.names}
_REASONING_BY_NAME = {name: entry for entry in REASONING_FORMATS for name in entry.names}


def get_tool_format(name: str | None) -> ToolFormat | HarmonyFormat | None:
    """Return the tool-call format with this name, or None if dyn has no parser for it."""
    return _TOOLS_BY_NAME.get((name or "").replace("-", "_"))


def get_reasoning_format(name: str | None) -> ThinkTagFormat | HarmonyFormat | None:
    """Return the reasoning format with this name, or None if dyn has no parser for it."""
    return _REASONING_BY_NAME.get((name or "").replace("-", "_"))


def resolve_tool_format(card: ModelCard) -> ToolFormat | HarmonyFormat | None:
    """Return the format of the model's tool parser, or None if that parser is not dyn's."""
    calls = card.output_format.calls
    if card.tool_parser == DERIVED_PARSER and calls:
        return ToolFormat((DERIVED_PARSER,), (calls,))
    return get_tool_format(card.tool_parser)


def resolve_reasoning_format(card: ModelCard) -> ThinkTagFormat | HarmonyFormat | None:
    """Return the format of the model's reasoning parser, or None if that parser is not dyn's."""
    markup = card.output_format.reasoning
    if card.reasoning_parser == DERIVED_PARSER and markup:
        return ThinkTagFormat.from_markup(markup)
    return get_reasoning_format(card.reasoning_parser)


def resolve_content_markup(card: ModelCard) -> ContentMarkup | None:
    """Return the markup around the model's content. Without parsers, the output stays raw."""
    return card.output_format.content if card.tool_parser or card.reasoning_parser else None


def resolve_call_markup(card: ModelCard) -> CallMarkup | None:
    """Return the one markup in which the model is expected to write calls, if it is known.

    For a parser that is not dyn's, this is the chat template's markup.
    """
    tool_format, from_template = resolve_tool_format(card), card.output_format.calls
    if tool_format and from_template not in tool_format.variants:
        return tool_format.variants[0]
    return from_template if card.tool_parser else None


def write_example_call(card: ModelCard) -> str | None:
    """Return a call as the model writes it, or None if the model's format is unknown."""
    markup = resolve_call_markup(card)
    return write_example(markup) if markup else None


def iter_markup(part: object) -> Iterator[str]:
    """Yield every markup string in a format, or in a tuple of formats.

    The detokenizer must keep the special tokens that occur in these, or the parser would miss them.
    """
    if isinstance(part, str):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from iter_markup(item)
    elif isinstance(part, Struct):
        yield from iter_markup(astuple(part))
    elif is_dataclass(part):
        names = {field.name for field in fields(part)} - {"names"}
        yield from iter_markup(tuple(getattr(part, name) for name in sorted(names)))
