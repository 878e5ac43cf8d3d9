"""Runs an engine's own streaming reasoning and tool-call parsers in dyn's output pipeline."""

import difflib
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from dyn_cli.backends.common.transformers_processing import get_special_tokens
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, Request, ToolCallDelta
from dyn_cli.processing.parsers.deltas import DeltaBuilder
from dyn_cli.processing.parsers.formats import get_reasoning_format, get_tool_format
from dyn_cli.processing.parsers.output_parser import OutputParser
from dyn_cli.processing.parsers.reader import TextSink
from dyn_cli.processing.postprocessor import PROMPT_END_TOKENS, ParsedOutputStream
from dyn_cli.processing.tokenizer.detokenizer import Detokenizer

ReasoningSplitter = Callable[[str | None], tuple[str | None, str | None]]
"""Splits the next piece of output into reasoning and other text. None marks the end of output."""
ToolCallExtractor = Callable[[str | None], tuple[str | None, Iterable[ToolCallDelta]]]
"""Splits the next piece of output into content and tool calls. None marks the end of output.

A delta with a name begins a new call, and one without a name continues the latest call.
"""


def resolve_parser_names(
    card: ModelCard, engine: str, tools: Collection[str], reasoning: Collection[str]
) -> tuple[str | None, str | None]:
    """Return this engine's names for the model's tool-call parser and reasoning parser.

    `tools` and `reasoning` are the names that the engine has. The card may use another engine's
    name for a parser, so every name that dyn knows for the same format is tried.
    """

    def resolve(
        flag: str, given: str | None, output_format: Any, known: Collection[str]
    ) -> str | None:
        if given is None:
            return None
        for name in (given, *(output_format.names if output_format else ())):
            for spelling in (name, name.replace("_", "-")):
                if spelling in known:
                    return spelling
        # A name that dyn knows is not a typo, so it gets no spelling suggestion.
        similar = [] if output_format else difflib.get_close_matches(given, known, 1)
        fix = f"Did you mean {similar[0]}?" if similar else f"It has {', '.join(sorted(known))}."
        raise ConfigError(f"{flag}: {engine} has no parser {given!r}. {fix}")

    tool_format = get_tool_format(card.tool_parser)
    reasoning_format = get_reasoning_format(card.reasoning_parser)
    return (
        resolve("--tool-call-parser", card.tool_parser, tool_format, tools),
        resolve("--reasoning-parser", card.reasoning_parser, reasoning_format, reasoning),
    )


class EnginePostprocessor:
    """A `Postprocessor` that uses an engine's parsers, and dyn's detokenizer and stop strings."""

    def __init__(
        self,
        tokenizer: Any,
        reasoning: Callable[[ChatContext, str], ReasoningSplitter] | None,
        calls: Callable[[ChatContext], ToolCallExtractor] | None,
        reasoning_markers: Callable[[], tuple[str, str] | None] = lambda: None,
    ) -> None:
        """Take a transformers tokenizer, and factories that create each sequence's parsers.

        `reasoning` also receives the text at the end of the prompt, which shows whether the chat
        template has already opened a reasoning block.
        """
        self._decode = partial(tokenizer.decode, skip_special_tokens=False)
        self._special_token_ids = frozenset(get_special_tokens(tokenizer))
        self._eos_token_ids = frozenset([tokenizer.eos_token_id])
        self._create_reasoning_parser = reasoning
        self._create_tool_parser = calls
        self.reasoning_markers = reasoning_markers

    def begin(self, request: Request) -> ParsedOutputStream:
        chat, reasoning, calls = request.chat, None, None
        if chat and self._create_reasoning_parser:
            prompt_end = self._decode(request.token_ids[-PROMPT_END_TOKENS:])
            reasoning = partial(_ReasoningStage, self._create_reasoning_parser(chat, prompt_end))
        if chat and chat.tools and self._create_tool_parser:
            calls = partial(_ToolCallStage, self._create_tool_parser(chat))
        # Engines do not say which special tokens a parser needs, so a parser sees all but EOS.
        skipped = self._eos_token_ids if reasoning or calls else self._special_token_ids
        detokenizer = Detokenizer(
            self._decode, request.token_ids, skipped if request.decoding.skip_special_tokens else ()
        )
        return ParsedOutputStream(
            request, detokenizer, OutputParser(request.decoding, reasoning, calls)
        )


class _ReasoningStage:
    """Adapts an engine's reasoning parser to a stage of `OutputParser`."""

    def __init__(
        self, split: ReasoningSplitter, builder: DeltaBuilder, next_stage: TextSink
    ) -> None:
        self._split = split
        self._builder = builder
        self._next_stage = next_stage

    def feed(self, text: str | None) -> None:
        if text != "":
            reasoning, rest = self._split(text)
            self._builder.add_reasoning(reasoning or "")
            self._next_stage(rest or "")

    def end(self, *, cut_off: bool) -> None:
        self.feed(None)


class _ToolCallStage:
    """Adapts an engine's tool-call parser to a stage of `OutputParser`."""

    def __init__(
        self, extract: ToolCallExtractor, builder: DeltaBuilder, next_stage: TextSink
    ) -> None:
        self._extract = extract
        self._builder = builder
        self._next_stage = next_stage

    def feed(self, text: str | None) -> None:
        if text != "":
            content, calls = self._extract(text)
            self._next_stage(content or "")
            for call in calls:
                if call.name:
                    self._builder.begin_call(call.name)
                self._builder.add_arguments(call.arguments)

    def end(self, *, cut_off: bool) -> None:
        self.feed(None)
