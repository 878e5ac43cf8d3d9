"""Tells a model's tool-call and reasoning formats from its chat template."""

import json
import os.path

from dyn_cli.core.request import ChatContext, Decoding, join_deltas
from dyn_cli.processing.chat.capabilities import (
    CALL_ARGUMENTS,
    CALL_NAME,
    QUESTION,
    TOOLS,
    Prober,
    tool_turn,
)
from dyn_cli.processing.chat.renderer import ShapedTemplate
from dyn_cli.processing.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from dyn_cli.processing.parsers.output_parser import build_output_parser
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.tool_calls import ToolFormat


def detect_tool_parser(template: ShapedTemplate) -> str | None:
    """The format that reads back what the template writes for a call."""
    prober = Prober(template.render, template.shape)
    question, call, _ = tool_turn()
    prompt = prober.text([question], TOOLS)
    if template.shape.tool_turns_as_text:
        # Some templates ask for calls in this format, and leave writing them down to the client.
        return "hermes" if "<tool_call>" in prompt and '"arguments"' in prompt else None
    written = prober.text([question, call], TOOLS, prompts=False)
    # The model's own text starts where the prompt ends, unless the prompt has more than history.
    candidates = (
        written[len(os.path.commonprefix([prompt, written])) :],  # noqa: RUF071 (by letters)
        written.partition(QUESTION)[2],
    )
    readers = (fmt for text in candidates for fmt in TOOL_FORMATS if _reads_back(fmt, text))
    return next((fmt.names[0] for fmt in readers), None)


def detect_reasoning_parser(template: ShapedTemplate) -> str | None:
    for fmt in REASONING_FORMATS:
        if (
            fmt.open if isinstance(fmt, ThinkTagFormat) else fmt.reasoning_channel
        ) in template.source:
            return fmt.names[0]
    return None


def _reads_back(fmt: ToolFormat | HarmonyFormat, text: str) -> bool:
    parser = build_output_parser(Decoding(), ChatContext(tools=list(TOOLS)), fmt)
    parser.feed(text)
    delta = join_deltas(parser.take([], "stop"))
    if delta.finish != "tool_calls" or len(delta.tool_calls) != 1:
        return False
    (call,) = delta.tool_calls
    return (call.name, json.loads(call.arguments)) == (CALL_NAME, CALL_ARGUMENTS)
