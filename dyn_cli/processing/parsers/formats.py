"""The tool-call and reasoning formats that dyn parses, as data.

Formats are looked up by the names that engines use for `--tool-call-parser` and
`--reasoning-parser`.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from dyn_cli.core.model_card import ModelCard
from dyn_cli.processing.parsers.json_calls import JsonObjectSyntax, NameThenJsonSyntax
from dyn_cli.processing.parsers.python_calls import PythonCallSyntax
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.tagged_calls import TaggedCallSyntax
from dyn_cli.processing.parsers.tool_calls import CallListSyntax, ToolFormat

_ARGUMENTS = '{"city": "Oslo", "days": 2}'


def _make_deepseek_marker(word: str) -> str:
    """Spell a DeepSeek marker, which uses full-width bars and U+2581 in place of spaces."""
    return f"<\uff5ctool\u2581{word.replace(' ', chr(0x2581))}\uff5c>"


DEEPSEEK_CALLS = _make_deepseek_marker("calls begin")
DEEPSEEK_CALL = _make_deepseek_marker("call begin")
DEEPSEEK_SEP = _make_deepseek_marker("sep")
DEEPSEEK_CALL_END = _make_deepseek_marker("call end")
DEEPSEEK_CALLS_END = _make_deepseek_marker("calls end")

TOOL_FORMATS: tuple[ToolFormat | HarmonyFormat, ...] = (
    ToolFormat(
        names=("hermes", "qwen", "qwen25", "qwen3", "qwen3_json"),
        markers=("<tool_call>",),
        syntaxes=(CallListSyntax(JsonObjectSyntax(), after_call=("</tool_call>",)),),
        example=f'<tool_call>\n{{"name": "get_weather", "arguments": {_ARGUMENTS}}}\n</tool_call>',
    ),
    ToolFormat(
        names=("qwen3_coder", "qwen3_xml"),
        markers=("<tool_call>",),
        syntaxes=(
            CallListSyntax(
                TaggedCallSyntax(
                    start="<function=",
                    after_name=">",
                    before_key="<parameter=",
                    after_key=(">",),
                    after_value="</parameter>",
                    end="</function>",
                    values_on_own_lines=True,
                ),
                suffix=("</tool_call>",),
            ),
        ),
        example=(
            "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
        ),
    ),
    ToolFormat(
        names=("glm45", "glm47", "glm", "glm4"),
        markers=("<tool_call>",),
        syntaxes=(
            CallListSyntax(
                TaggedCallSyntax(
                    before_key="<arg_key>",
                    after_key=("</arg_key>", "<arg_value>"),
                    after_value="</arg_value>",
                    end="</tool_call>",
                )
            ),
        ),
        example=(
            "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
            "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
        ),
    ),
    ToolFormat(
        names=("mistral",),
        markers=("[TOOL_CALLS]",),
        syntaxes=(
            CallListSyntax(JsonObjectSyntax(), prefix="[", separator=",", suffix=("]",)),
            CallListSyntax(NameThenJsonSyntax(after_name=("[ARGS]",))),
        ),
        example=f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {_ARGUMENTS}}}]',
    ),
    ToolFormat(
        names=("deepseek_v3", "deepseekv3"),
        markers=(DEEPSEEK_CALLS,),
        syntaxes=(
            CallListSyntax(
                NameThenJsonSyntax(
                    f"{DEEPSEEK_CALL}function{DEEPSEEK_SEP}", after_name=("```json",)
                ),
                after_call=("```", DEEPSEEK_CALL_END),
                suffix=(DEEPSEEK_CALLS_END,),
            ),
        ),
        example=(
            f"{DEEPSEEK_CALLS}{DEEPSEEK_CALL}function{DEEPSEEK_SEP}get_weather\n"
            f"```json\n{_ARGUMENTS}\n```{DEEPSEEK_CALL_END}{DEEPSEEK_CALLS_END}"
        ),
    ),
    ToolFormat(
        names=("deepseek_v31", "deepseekv31"),
        markers=(DEEPSEEK_CALLS,),
        syntaxes=(
            CallListSyntax(
                NameThenJsonSyntax(DEEPSEEK_CALL, after_name=(DEEPSEEK_SEP,)),
                after_call=(DEEPSEEK_CALL_END,),
                suffix=(DEEPSEEK_CALLS_END,),
            ),
        ),
        example=(
            f"{DEEPSEEK_CALLS}{DEEPSEEK_CALL}get_weather{DEEPSEEK_SEP}{_ARGUMENTS}"
            f"{DEEPSEEK_CALL_END}{DEEPSEEK_CALLS_END}"
        ),
    ),
    ToolFormat(
        names=("llama3_json", "llama4_json", "llama3"),
        markers=("<|python_tag|>",),
        unmarked_start="{",
        syntaxes=(CallListSyntax(JsonObjectSyntax(), separator=";"),),
        example=f'{{"name": "get_weather", "parameters": {_ARGUMENTS}}}',
    ),
    ToolFormat(
        names=("pythonic", "llama4_pythonic"),
        markers=("<|python_start|>",),
        unmarked_start="[",
        syntaxes=(
            CallListSyntax(
                PythonCallSyntax(), prefix="[", separator=",", suffix=("]", "<|python_end|>")
            ),
        ),
        example='[get_weather(city="Oslo", days=2)]',
    ),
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


def resolve_reasoning_format(card: ModelCard) -> ThinkTagFormat | HarmonyFormat | None:
    """Return the model's reasoning format, or None if it has none that dyn can parse."""
    return get_reasoning_format(card.reasoning_parser)


def iter_markup(part: object) -> Iterator[str]:
    """Yield every markup string in a format, or in a tuple of formats.

    The detokenizer must keep the special tokens that occur in these, or the parser would miss them.
    """
    if isinstance(part, str):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from iter_markup(item)
    elif is_dataclass(part):
        names = {field.name for field in fields(part)} - {"names", "example"}
        yield from iter_markup(tuple(getattr(part, name) for name in sorted(names)))
