"""Puts an engine's own streaming parsers, which take text, in the place of dyn's."""

import difflib
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from dyn_cli.backends.common.transformers_processing import get_special_tokens
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, Request, ToolCallDelta
from dyn_cli.processing.parsers.formats import get_reasoning_format, get_tool_format
from dyn_cli.processing.parsers.output_parser import OutputParser
from dyn_cli.processing.parsers.parts import DeltaBuilder
from dyn_cli.processing.parsers.reader import TextSink
from dyn_cli.processing.postprocessor import PROMPT_END_TOKENS, ParsedOutputStream
from dyn_cli.processing.tokenizer.detokenizer import Detokenizer

SplitReasoning = Callable[[str | None], tuple[str | None, str | None]]
"""From a piece of text, or None at the end, to its reasoning and the rest."""
FindCalls = Callable[[str | None], tuple[str | None, Iterable[ToolCallDelta]]]
"""The same for content and calls. A name begins a call, and other pieces continue the last."""


def resolve_parser_names(
    card: ModelCard, engine: str, tools: Collection[str], reasoning: Collection[str]
) -> tuple[str | None, str | None]:
    """The engine's names for the card's two parsers, which may be named as another engine does."""

    def translate(flag: str, given: str | None, fmt: Any, known: Collection[str]) -> str | None:
        if given is None:
            return None
        for name in (given, *(fmt.names if fmt else ())):
            for spelling in (name, name.replace("_", "-")):
                if spelling in known:
                    return spelling
        near = [] if fmt else difflib.get_close_matches(given, known, 1)
        fix = f"Did you mean {near[0]}?" if near else f"It has {', '.join(sorted(known))}."
        raise ConfigError(f"{flag}: {engine} has no parser {given!r}. {fix}")

    tool, thought = card.tool_parser, card.reasoning_parser
    return (
        translate("--tool-call-parser", tool, get_tool_format(tool), tools),
        translate("--reasoning-parser", thought, get_reasoning_format(thought), reasoning),
    )


class EnginePostprocessor:
    def __init__(
        self,
        tokenizer: Any,
        reasoning: Callable[[ChatContext, str], SplitReasoning] | None,
        calls: Callable[[ChatContext], FindCalls] | None,
        reasoning_markers: Callable[[], tuple[str, str] | None] = lambda: None,
    ) -> None:
        """`tokenizer` is one of transformers'. `reasoning` also gets the end of the prompt."""
        self._decode = partial(tokenizer.decode, skip_special_tokens=False)
        self._special = frozenset(get_special_tokens(tokenizer))
        self._eos = frozenset([tokenizer.eos_token_id])
        self._reasoning = reasoning
        self._calls = calls
        self.reasoning_markers = reasoning_markers

    def begin(self, request: Request) -> ParsedOutputStream:
        chat, reasoning, calls = request.chat, None, None
        if chat and self._reasoning:
            prompt_end = self._decode(request.token_ids[-PROMPT_END_TOKENS:])
            reasoning = partial(_ReasoningStage, self._reasoning(chat, prompt_end))
        if chat and chat.tools and self._calls:
            calls = partial(_CallStage, self._calls(chat))
        # Which special tokens a parser needs is its own secret.
        skipped = self._eos if reasoning or calls else self._special
        detokenizer = Detokenizer(
            self._decode, request.token_ids, skipped if request.decoding.skip_special_tokens else ()
        )
        return ParsedOutputStream(
            request, detokenizer, OutputParser(request.decoding, reasoning, calls)
        )


class _ReasoningStage:
    def __init__(self, split: SplitReasoning, parts: DeltaBuilder, rest: TextSink) -> None:
        self._split = split
        self._parts = parts
        self._rest = rest

    def feed(self, text: str | None) -> None:
        if text != "":
            reasoning, rest = self._split(text)
            self._parts.reasoning.append(reasoning or "")
            self._rest(rest or "")

    def end(self, *, cut_off: bool) -> None:
        self.feed(None)


class _CallStage:
    def __init__(self, find: FindCalls, parts: DeltaBuilder, content: TextSink) -> None:
        self._find = find
        self._parts = parts
        self._content = content

    def feed(self, text: str | None) -> None:
        if text != "":
            content, calls = self._find(text)
            self._content(content or "")
            for call in calls:
                if call.name:
                    self._parts.begin_call(call.name)
                self._parts.add_arguments(call.arguments)

    def end(self, *, cut_off: bool) -> None:
        self.feed(None)
