"""Adds dyn's derived parsers to an engine's postprocessor, which has no name for such a format.

The engine decodes the tokens and runs any parser of its own. The content that it leaves then goes
through dyn's parsers and stop strings.
"""

from collections.abc import Callable

from msgspec.structs import replace

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.output_format import DERIVED_PARSER
from dyn_cli.core.processing import Answer, Postprocessor
from dyn_cli.core.request import Decoding, Delta, FinishReason, Request, Sampling
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.processing.parsers.formats import (
    resolve_content_markup,
    resolve_reasoning_format,
    resolve_tool_format,
)
from dyn_cli.processing.parsers.output_parser import OutputParser, build_output_parser
from dyn_cli.processing.parsers.reasoning import ThinkTagFormat
from dyn_cli.processing.postprocessor import PROMPT_END_TOKENS

_RAW_TEXT = Decoding(skip_special_tokens=False)


def add_derived_parsers(
    create: Callable[[ModelCard], Postprocessor], card: ModelCard
) -> Postprocessor:
    """Return the postprocessor that `create` makes, with the card's derived parsers after it."""
    if DERIVED_PARSER not in (card.tool_parser, card.reasoning_parser):
        return create(card)
    tools, reasoning = card.tool_parser, card.reasoning_parser
    engine_card = replace(
        card,
        tool_parser=None if tools == DERIVED_PARSER else tools,
        reasoning_parser=None if reasoning == DERIVED_PARSER else reasoning,
    )
    return DerivedFormatPostprocessor(create(engine_card), card)


class DerivedFormatPostprocessor:
    """An engine's postprocessor, followed by those of the model's parsers that are derived."""

    def __init__(self, engine: Postprocessor, card: ModelCard) -> None:
        self._engine = engine
        self._tool_format = (
            resolve_tool_format(card) if card.tool_parser == DERIVED_PARSER else None
        )
        self._reasoning_format = None
        if card.reasoning_parser == DERIVED_PARSER:
            self._reasoning_format = resolve_reasoning_format(card)
        self._content_markup = resolve_content_markup(card)
        self.reasoning_markers = getattr(engine, "reasoning_markers", None)

    def begin(self, request: Request) -> Answer:
        chat, reasoning = request.chat, self._reasoning_format
        if chat is None:
            return self._engine.begin(request)
        if isinstance(reasoning, ThinkTagFormat):
            is_open = reasoning.is_open_after_prompt(chat, lambda: self._decode_prompt_end(request))
            chat = replace(chat, reasoning_open=is_open)
        parser = build_output_parser(
            request.decoding, chat, self._tool_format, reasoning, self._content_markup
        )
        engine_stream = self._engine.begin(replace(request, decoding=_RAW_TEXT))
        return _ChainedOutputStream(engine_stream, parser, request.sampling.min_tokens)

    def _decode_prompt_end(self, request: Request) -> str:
        token_ids = request.token_ids[-PROMPT_END_TOKENS:]
        sampling = Sampling(max_tokens=PROMPT_END_TOKENS)
        completion = Request(
            id=request.id, token_ids=token_ids, sampling=sampling, decoding=_RAW_TEXT
        )
        return self._engine.begin(completion).push(token_ids, "length").content


class _ChainedOutputStream(OutputStream):
    """Feeds the content of an engine's deltas to a parser, and passes their other parts on."""

    def __init__(self, engine: Answer, parser: OutputParser, min_tokens: int) -> None:
        self._engine = engine
        self._parser = parser
        self._min_tokens_left = min_tokens

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        # Go token by token, so that the number of tokens used does not depend on chunking.
        for used in range(1, len(token_ids) + 1) if token_ids else (0,):
            is_last = used == len(token_ids)
            delta = self._engine.push(token_ids[used - 1 : used], finish if is_last else None)
            self._parser.output.add_reasoning(delta.reasoning)
            self._min_tokens_left -= 1
            if self._parser.feed(delta.content, may_stop=self._min_tokens_left < 0):
                return self._parser.take(token_ids[:used], "stop")
            for call in delta.tool_calls:
                if call.name:
                    self._parser.output.begin_call(call.name)
                self._parser.output.add_arguments(call.arguments, call.index)
        return self._parser.take(token_ids, finish)
