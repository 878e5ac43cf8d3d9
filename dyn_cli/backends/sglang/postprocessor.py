"""The engine postprocessor for SGLang, built from SGLang's own tokenizer and parsers."""

from functools import partial
from typing import Any

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser

from dyn_cli.backends.common.engine_parsers import (
    EnginePostprocessor,
    ReasoningSplitter,
    ToolCallExtractor,
    resolve_parser_names,
)
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, ToolCallDelta

try:
    from sglang.srt.hf_transformers import get_tokenizer
except ImportError:  # before SGLang 1.0
    from sglang.srt.utils.hf_transformers import get_tokenizer


def build_postprocessor(card: ModelCard) -> EnginePostprocessor:
    tool_parser, reasoning_parser = resolve_parser_names(
        card, "SGLang", FunctionCallParser.ToolCallParserEnum, ReasoningParser.DetectorMap
    )
    try:
        tokenizer = get_tokenizer(
            card.tokenizer_dir,
            tokenizer_mode=card.tokenizer_mode,
            trust_remote_code=card.trust_remote_code,
        )
    except (ValueError, OSError, RuntimeError) as error:
        raise ConfigError(f"SGLang cannot load the tokenizer: {error}") from error
    return EnginePostprocessor(
        tokenizer,
        partial(_start_reasoning_parser, reasoning_parser, tokenizer) if reasoning_parser else None,
        partial(_start_tool_parser, tool_parser, tokenizer) if tool_parser else None,
        partial(_get_reasoning_markers, reasoning_parser, tokenizer),
    )


def _get_reasoning_markers(name: str | None, tokenizer: Any) -> tuple[str, str] | None:
    detector = ReasoningParser(name, tokenizer=tokenizer).detector
    markers = detector.think_start_token, detector.think_end_token
    return markers if all(markers) else None


def _start_reasoning_parser(
    name: str, tokenizer: Any, chat: ChatContext, prompt_end: str
) -> ReasoningSplitter:
    """Return a function that separates one response's reasoning from the rest of its text."""
    build = partial(
        ReasoningParser,
        name,
        request=ChatCompletionRequest(messages=[], chat_template_kwargs=chat.template_kwargs),
        tokenizer=tokenizer,
        tool_call_parser_active=bool(chat.tools),
    )
    parser, is_open = build(), chat.reasoning_open
    if is_open is None:
        # SGLang's server learns from the chat template whether the prompt opens the reasoning.
        # A worker has no template, so it looks at the end of the prompt.
        opening, closing = parser.detector.think_start_token, parser.detector.think_end_token
        end = prompt_end.rstrip()
        if end.endswith((opening, closing)):
            is_open = end.endswith(opening)
    if is_open is not None:
        parser = build(force_reasoning=is_open)
    return lambda text: (
        parser.parse_stream_end() if text is None else parser.parse_stream_chunk(text)
    )


def _start_tool_parser(name: str, tokenizer: Any, chat: ChatContext) -> ToolCallExtractor:
    """Return a function that separates one response's tool calls from its content."""
    try:
        tools = [Tool.model_validate(tool) for tool in chat.tools]
    except ValueError as error:
        raise InvalidRequest(f"SGLang rejects these tools: {error}", "tools") from error
    parser = FunctionCallParser(tools, name, tokenizer=tokenizer)

    def find(text: str | None) -> tuple[str, list[ToolCallDelta]]:
        content, items = (
            parser.parse_stream_end() if text is None else parser.parse_stream_chunk(text)
        )
        return content, [ToolCallDelta(c.tool_index, c.name, c.parameters or "") for c in items]

    return find
