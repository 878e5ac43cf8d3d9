"""Detects a model's tool-call and reasoning formats from its chat template."""

import json
import os.path

from dyn_cli.core.request import ChatContext, Decoding, join_deltas
from dyn_cli.processing.chat.capabilities import (
    PROBE_ARGUMENTS,
    PROBE_FUNCTION,
    PROBE_QUESTION,
    PROBE_TOOLS,
    TemplateProber,
    make_tool_turn,
)
from dyn_cli.processing.chat.renderer import ChatTemplate
from dyn_cli.processing.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from dyn_cli.processing.parsers.output_parser import build_output_parser
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.tool_calls import ToolFormat


def detect_tool_parser(template: ChatTemplate) -> str | None:
    """Return the name of the format that can parse a call as the template renders it."""
    prober = TemplateProber(template.render_messages, template.capabilities)
    question, call, _result = make_tool_turn()
    prompt = prober.render([question], PROBE_TOOLS)
    if template.capabilities.needs_tool_turns_as_text:
        # Some templates ask the model for Hermes calls, but cannot render such calls themselves.
        return "hermes" if "<tool_call>" in prompt and '"arguments"' in prompt else None
    with_call = prober.render([question, call], PROBE_TOOLS, add_generation_prompt=False)
    # The model's own text usually starts where the two renderings diverge. If the generation prompt
    # has text that the history lacks, fall back to everything after the question.
    common_prefix = os.path.commonprefix([prompt, with_call])  # noqa: RUF071 (these are not paths)
    for text in (with_call.removeprefix(common_prefix), with_call.partition(PROBE_QUESTION)[2]):
        for tool_format in TOOL_FORMATS:
            if _parses_probe_call(tool_format, text):
                return tool_format.names[0]
    return None


def detect_reasoning_parser(template: ChatTemplate) -> str | None:
    """Return the name of the first reasoning format whose opening marker is in the template."""
    for candidate in REASONING_FORMATS:
        marker = (
            candidate.open if isinstance(candidate, ThinkTagFormat) else candidate.reasoning_channel
        )
        if marker in template.source:
            return candidate.names[0]
    return None


def _parses_probe_call(tool_format: ToolFormat | HarmonyFormat, text: str) -> bool:
    parser = build_output_parser(Decoding(), ChatContext(tools=list(PROBE_TOOLS)), tool_format)
    parser.feed(text)
    output = join_deltas(parser.take([], "stop"))
    if output.finish != "tool_calls" or len(output.tool_calls) != 1:
        return False
    (call,) = output.tool_calls
    return (call.name, json.loads(call.arguments)) == (PROBE_FUNCTION, PROBE_ARGUMENTS)
