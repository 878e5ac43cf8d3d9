"""The engine postprocessor for TensorRT-LLM, built from its own tokenizer and parsers."""

import inspect
from functools import partial
from typing import Any

from tensorrt_llm.llmapi.reasoning_parser import ReasoningParserFactory
from tensorrt_llm.serve.openai_protocol import ChatCompletionToolsParam
from tensorrt_llm.serve.tool_parser.tool_parser_factory import ToolParserFactory

from dyn_cli.backends.common.engine_parsers import (
    EnginePostprocessor,
    ReasoningSplitter,
    ToolCallExtractor,
    resolve_parser_names,
)
from dyn_cli.backends.trtllm.tokenizer import load_tokenizer
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, ToolCallDelta


def build_postprocessor(card: ModelCard) -> EnginePostprocessor:
    factory = ReasoningParserFactory
    known = factory.keys() if hasattr(factory, "keys") else factory.parsers
    tool_parser, reasoning_parser = resolve_parser_names(
        card, "TensorRT-LLM", ToolParserFactory.parsers, known
    )
    tokenizer = load_tokenizer(card)
    return EnginePostprocessor(
        getattr(tokenizer, "tokenizer", tokenizer),
        partial(_start_reasoning_parser, reasoning_parser) if reasoning_parser else None,
        partial(_start_tool_parser, tool_parser) if tool_parser else None,
        partial(_get_reasoning_markers, reasoning_parser),
    )


def _create_reasoning_parser(name: str | None, template_kwargs: dict[str, Any]) -> Any:
    """Create a reasoning parser, with the chat template's variables if the release takes them."""
    create = ReasoningParserFactory.create_reasoning_parser
    if "chat_template_kwargs" in inspect.signature(create).parameters:
        return create(name, template_kwargs)
    return create(name)


def _get_reasoning_markers(name: str | None) -> tuple[str, str] | None:
    parser = _create_reasoning_parser(name, {})
    markers = getattr(parser, "reasoning_start", ""), getattr(parser, "reasoning_end", "")
    return markers if all(markers) else None


def _start_reasoning_parser(name: str, chat: ChatContext, prompt_end: str) -> ReasoningSplitter:
    """Return a function that separates one response's reasoning from the rest of its text."""
    create = partial(_create_reasoning_parser, name)
    parser, is_open = create(chat.template_kwargs), chat.reasoning_open
    opening = getattr(parser, "reasoning_start", "<think>")
    closing = getattr(parser, "reasoning_end", "</think>")
    end = prompt_end.rstrip()
    if is_open is None and end.endswith((opening, closing)):
        is_open = end.endswith(opening)
        # Some parsers take their initial state from these variables, and others from their name.
        parser = create(chat.template_kwargs | {"enable_thinking": is_open, "thinking": is_open})
    if is_open is not None and hasattr(parser, "in_reasoning"):
        parser.in_reasoning = is_open

    def split(text: str | None) -> tuple[str | None, str | None]:
        if text is None:
            return _flush_reasoning(parser)
        result = parser.parse_delta(text)
        return result.reasoning_content, result.content

    return split


def _flush_reasoning(parser: Any) -> tuple[str | None, str | None]:
    """Return the reasoning and the content that a parser still holds when the output ends."""
    if hasattr(parser, "finish"):
        result = parser.finish()
        if result.reasoning_content or result.content:
            return result.reasoning_content, result.content
    # Parsers hold back text that could begin a marker. In TensorRT-LLM 1.2 they have no
    # `finish`, and some later ones inherit a `finish` that returns nothing.
    held = getattr(parser, "_buffer", None)
    return (held, None) if getattr(parser, "in_reasoning", False) else (None, held)


def _start_tool_parser(name: str, chat: ChatContext) -> ToolCallExtractor:
    """Return a function that separates one response's tool calls from its content."""
    try:
        tools = [ChatCompletionToolsParam.model_validate(tool) for tool in chat.tools]
    except ValueError as error:
        raise InvalidRequest(f"TensorRT-LLM rejects these tools: {error}", "tools") from error
    parser = ToolParserFactory.create_tool_parser(name)

    def find(text: str | None) -> tuple[str, list[ToolCallDelta]]:
        if text is None:
            results = [parser.finish(tools)] if hasattr(parser, "finish") else []
        else:
            # Each increment yields one piece, such as a call's name, however much text is buffered.
            results = [parser.parse_streaming_increment(text, tools)]
            while any(call.name or call.parameters for call in results[-1].calls):
                results.append(parser.parse_streaming_increment("", tools))
        calls = [call for result in results for call in result.calls]
        return (
            "".join(result.normal_text or "" for result in results),
            [ToolCallDelta(call.tool_index, call.name, call.parameters or "") for call in calls],
        )

    return find
