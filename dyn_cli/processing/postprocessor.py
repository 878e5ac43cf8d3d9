"""dyn's own postprocessor: it detokenizes, and finds stop strings, reasoning and tool calls."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Postprocessor
from dyn_cli.core.request import ChatContext, Delta, FinishReason, Request
from dyn_cli.processing.parsers.deltas import OutputStream
from dyn_cli.processing.parsers.formats import (
    iter_markup,
    resolve_content_markup,
    resolve_reasoning_format,
    resolve_tool_format,
)
from dyn_cli.processing.parsers.output_parser import OutputParser, build_output_parser
from dyn_cli.processing.parsers.reasoning import ThinkTagFormat
from dyn_cli.processing.tokenizer.detokenizer import Detokenizer, TokenTextCache
from dyn_cli.processing.tokenizer.loading import load_tokenizer, read_decoder_type

PROMPT_END_TOKENS = 32
"""The number of final prompt tokens that are decoded to see whether a reasoning block is open."""


def default_postprocessor(card: ModelCard) -> Postprocessor:
    """Return dyn's built-in postprocessor for a model. A plug-in can wrap it.

    Raise `ConfigError` if the model has no usable tokenizer.json.
    """
    tokenizer = load_tokenizer(card)
    added = tokenizer.get_added_tokens_decoder()
    special_tokens = {token_id: token.content for token_id, token in added.items() if token.special}
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    is_byte_level = read_decoder_type(card) == "ByteLevel"
    return ParsingPostprocessor(card, decode, special_tokens, is_byte_level=is_byte_level)


class ParsingPostprocessor:
    """A postprocessor that combines dyn's parsers with any tokenizer's `decode` function."""

    def __init__(
        self,
        card: ModelCard,
        decode: Callable[[list[int]], str],
        special_tokens: Mapping[int, str],
        *,
        is_byte_level: bool = False,
    ) -> None:
        """`decode` must keep special tokens. `is_byte_level` says that it only joins bytes."""
        self._decode = decode
        self._token_texts = TokenTextCache(decode) if is_byte_level else None
        self._tool_format = resolve_tool_format(card)
        self._reasoning_format = resolve_reasoning_format(card)
        self._content_markup = resolve_content_markup(card)

        def find_skipped_ids(*formats: object) -> frozenset[int]:
            """Return the special tokens that the parsers of `formats` do not need to see."""
            markup = "\0".join(iter_markup(formats))
            return frozenset(n for n, text in special_tokens.items() if text not in markup)

        chat_formats = self._reasoning_format, self._content_markup
        self._skipped_in_completion = find_skipped_ids()
        self._skipped_in_chat = find_skipped_ids(*chat_formats)
        self._skipped_with_tools = find_skipped_ids(*chat_formats, self._tool_format)

    def begin(self, request: Request) -> "ParsedOutputStream":
        chat, decoding = request.chat, request.decoding
        if chat is None:
            parser, skipped_ids = OutputParser(decoding), self._skipped_in_completion
        else:
            chat = replace(chat, reasoning_open=self._is_reasoning_open(request, chat))
            tool_format = self._tool_format if chat.tools else None
            parser = build_output_parser(
                decoding, chat, tool_format, self._reasoning_format, self._content_markup
            )
            skipped_ids = self._skipped_with_tools if tool_format else self._skipped_in_chat
        detokenizer = Detokenizer(
            self._decode,
            request.token_ids,
            skipped_ids if decoding.skip_special_tokens else (),
            self._token_texts,
        )
        return ParsedOutputStream(request, detokenizer, parser)

    def _is_reasoning_open(self, request: Request, chat: ChatContext) -> bool:
        if not isinstance(self._reasoning_format, ThinkTagFormat):
            return bool(chat.reasoning_open)
        return self._reasoning_format.is_open_after_prompt(
            chat, lambda: self._decode(request.token_ids[-PROMPT_END_TOKENS:])
        )


class ParsedOutputStream(OutputStream):
    """Turns one sequence's tokens into deltas, with a detokenizer and then a parser."""

    def __init__(self, request: Request, detokenizer: Detokenizer, parser: OutputParser) -> None:
        keeps_stop = request.decoding.include_stop_str_in_output
        self._detokenizer = detokenizer
        self._parser = parser
        self._is_passthrough = parser.is_passthrough
        self._hidden_stop_ids = () if keeps_stop else request.sampling.stop_token_ids
        self._min_tokens_left = request.sampling.min_tokens

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        if self._is_passthrough and not finish and len(token_ids) == 1:  # The most common step.
            return [Delta(token_ids, self._detokenizer.push(token_ids[0]))]
        # Parse token by token, so that the number of tokens used does not depend on chunking.
        for used, token_id in enumerate(token_ids, 1):
            if finish == "stop" and used == len(token_ids) and token_id in self._hidden_stop_ids:
                break
            self._min_tokens_left -= 1
            text = self._detokenizer.push(token_id)
            if self._parser.feed(text, may_stop=self._min_tokens_left < 0):
                return self._parser.take(token_ids[:used], "stop")
        if finish:
            self._parser.feed(self._detokenizer.flush(), may_stop=self._min_tokens_left < 0)
        return self._parser.take(token_ids, finish)
