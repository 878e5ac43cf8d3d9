"""The formats that dyn parses, as data. Names are the engines'."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from dyn_cli.processing.parsers.json_calls import JsonObject, NameThenJson
from dyn_cli.processing.parsers.python_calls import PythonCall
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.tagged_calls import Tagged
from dyn_cli.processing.parsers.tool_calls import Layout, ToolFormat

_ARGUMENTS = '{"city": "Oslo", "days": 2}'


def _deepseek(word: str) -> str:
    return f"<\uff5ctool\u2581{word.replace(' ', chr(0x2581))}\uff5c>"


CALLS, CALL, SEP = _deepseek("calls begin"), _deepseek("call begin"), _deepseek("sep")
CALL_END, CALLS_END = _deepseek("call end"), _deepseek("calls end")

TOOL_FORMATS: tuple[ToolFormat | HarmonyFormat, ...] = (
    ToolFormat(
        names=("hermes", "qwen", "qwen25", "qwen3", "qwen3_json"),
        opens=("<tool_call>",),
        layouts=(Layout(JsonObject(), after_call=("</tool_call>",)),),
        example=f'<tool_call>\n{{"name": "get_weather", "arguments": {_ARGUMENTS}}}\n</tool_call>',
    ),
    ToolFormat(
        names=("qwen3_coder", "qwen3_xml"),
        opens=("<tool_call>",),
        layouts=(
            Layout(
                Tagged(
                    start="<function=",
                    after_name=">",
                    before_key="<parameter=",
                    after_key=(">",),
                    after_value="</parameter>",
                    end="</function>",
                    framed=True,
                ),
                close=("</tool_call>",),
            ),
        ),
        example=(
            "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
        ),
    ),
    ToolFormat(
        names=("glm45", "glm47", "glm", "glm4"),
        opens=("<tool_call>",),
        layouts=(
            Layout(
                Tagged(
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
        opens=("[TOOL_CALLS]",),
        layouts=(
            Layout(JsonObject(), lead="[", separator=",", close=("]",)),
            Layout(NameThenJson(between=("[ARGS]",))),
        ),
        example=f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {_ARGUMENTS}}}]',
    ),
    ToolFormat(
        names=("deepseek_v3", "deepseekv3"),
        opens=(CALLS,),
        layouts=(
            Layout(
                NameThenJson(f"{CALL}function{SEP}", between=("```json",)),
                after_call=("```", CALL_END),
                close=(CALLS_END,),
            ),
        ),
        example=(
            f"{CALLS}{CALL}function{SEP}get_weather\n```json\n{_ARGUMENTS}\n```"
            f"{CALL_END}{CALLS_END}"
        ),
    ),
    ToolFormat(
        names=("deepseek_v31", "deepseekv31"),
        opens=(CALLS,),
        layouts=(
            Layout(NameThenJson(CALL, between=(SEP,)), after_call=(CALL_END,), close=(CALLS_END,)),
        ),
        example=f"{CALLS}{CALL}get_weather{SEP}{_ARGUMENTS}{CALL_END}{CALLS_END}",
    ),
    ToolFormat(
        names=("llama3_json", "llama4_json", "llama3"),
        opens=("<|python_tag|>",),
        bare="{",
        layouts=(Layout(JsonObject(), separator=";"),),
        example=f'{{"name": "get_weather", "parameters": {_ARGUMENTS}}}',
    ),
    ToolFormat(
        names=("pythonic", "llama4_pythonic"),
        opens=("<|python_start|>",),
        bare="[",
        layouts=(Layout(PythonCall(), lead="[", separator=",", close=("]", "<|python_end|>")),),
        example='[get_weather(city="Oslo", days=2)]',
    ),
    HarmonyFormat(names=("openai", "gpt_oss", "harmony")),
)

REASONING_FORMATS: tuple[ThinkTagFormat | HarmonyFormat, ...] = (
    ThinkTagFormat(
        names=("qwen3", "glm45", "glm47", "deepseek_v3", "think"), open="<think>", close="</think>"
    ),
    ThinkTagFormat(
        names=("deepseek_r1", "qwen3_thinking"), open="<think>", close="</think>", implied=True
    ),
    ThinkTagFormat(names=("mistral",), open="[THINK]", close="[/THINK]"),
    HarmonyFormat(names=("openai_gptoss", "gpt_oss", "harmony")),
)

_TOOLS_BY_NAME = {name: fmt for fmt in TOOL_FORMATS for name in fmt.names}
_REASONING_BY_NAME = {name: fmt for fmt in REASONING_FORMATS for name in fmt.names}


def get_tool_format(name: str | None) -> ToolFormat | HarmonyFormat | None:
    return _TOOLS_BY_NAME.get((name or "").replace("-", "_"))


def get_reasoning_format(name: str | None) -> ThinkTagFormat | HarmonyFormat | None:
    return _REASONING_BY_NAME.get((name or "").replace("-", "_"))


def literals(part: object) -> Iterator[str]:
    """A format's markup, which tells the special tokens that its scanner must see."""
    if isinstance(part, str):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from literals(item)
    elif is_dataclass(part):
        names = {field.name for field in fields(part)} - {"names", "example"}
        yield from literals(tuple(getattr(part, name) for name in sorted(names)))
