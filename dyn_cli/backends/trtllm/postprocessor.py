"""TensorRT-LLM's own tokenizer and parsers."""

from functools import partial

from tensorrt_llm.llmapi.reasoning_parser import ReasoningParserFactory
from tensorrt_llm.serve.openai_protocol import ChatCompletionToolsParam
from tensorrt_llm.serve.tool_parser.tool_parser_factory import ToolParserFactory

from dyn_cli.backends.engine_parsers import (
    EnginePostprocessor,
    FindCalls,
    SplitReasoning,
    parser_names,
)
from dyn_cli.backends.trtllm.tokenizer import load_tokenizer
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import ChatContext, ToolCallDelta


def postprocessor(card: ModelCard) -> EnginePostprocessor:
    factory = ReasoningParserFactory
    known = factory.keys() if hasattr(factory, "keys") else factory.parsers
    tools, reasoning = parser_names(card, "TensorRT-LLM", ToolParserFactory.parsers, known)
    tokenizer = load_tokenizer(card)
    return EnginePostprocessor(
        getattr(tokenizer, "tokenizer", tokenizer),
        partial(_reasoning, reasoning) if reasoning else None,
        partial(_calls, tools) if tools else None,
        partial(_markers, reasoning),
    )


def _markers(name: str | None) -> tuple[str, str] | None:
    parser = ReasoningParserFactory.create_reasoning_parser(name, {})
    markers = getattr(parser, "reasoning_start", ""), getattr(parser, "reasoning_end", "")
    return markers if all(markers) else None


def _reasoning(name: str, chat: ChatContext, prompt_end: str) -> SplitReasoning:
    make = partial(ReasoningParserFactory.create_reasoning_parser, name)
    parser, is_open = make(chat.template_kwargs), chat.reasoning_open
    opening = getattr(parser, "reasoning_start", "<think>")
    closing = getattr(parser, "reasoning_end", "</think>")
    if is_open is None and (end := prompt_end.rstrip()).endswith((opening, closing)):
        is_open = end.endswith(opening)
        # Some parsers take their first state from these variables, and others from their name.
        parser = make(chat.template_kwargs | {"enable_thinking": is_open, "thinking": is_open})
    if is_open is not None and hasattr(parser, "in_reasoning"):
        parser.in_reasoning = is_open

    def split(text: str | None) -> tuple[str | None, str | None]:
        if text is None and not hasattr(parser, "finish"):
            return None, None
        result = parser.finish() if text is None else parser.parse_delta(text)
        return result.reasoning_content, result.content

    return split


def _calls(name: str, chat: ChatContext) -> FindCalls:
    try:
        tools = [ChatCompletionToolsParam.model_validate(tool) for tool in chat.tools]
    except ValueError as error:
        raise InvalidRequest(f"TensorRT-LLM refuses these tools: {error}", "tools") from error
    parser = ToolParserFactory.create_tool_parser(name)

    def find(text: str | None) -> tuple[str, list[ToolCallDelta]]:
        if text is None:
            results = [parser.finish(tools)] if hasattr(parser, "finish") else []
        else:
            # A parser takes one step at a time, such as a call's name, however much text it has.
            results = [parser.parse_streaming_increment(text, tools)]
            while any(call.name or call.parameters for call in results[-1].calls):
                results.append(parser.parse_streaming_increment("", tools))
        calls = [call for result in results for call in result.calls]
        return (
            "".join(result.normal_text or "" for result in results),
            [ToolCallDelta(call.tool_index, call.name, call.parameters or "") for call in calls],
        )

    return find
