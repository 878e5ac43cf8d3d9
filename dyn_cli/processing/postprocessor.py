"""dyn's own postprocessor: text, stop strings, reasoning and tool calls."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Postprocessor
from dyn_cli.core.request import ChatContext, Delta, FinishReason, Request
from dyn_cli.processing.parsers.formats import get_reasoning_format, get_tool_format, literals
from dyn_cli.processing.parsers.output_parser import OutputParser, build_output_parser
from dyn_cli.processing.parsers.reasoning import ThinkTagFormat
from dyn_cli.processing.tokenizer.detokenizer import Detokenizer, TokenTexts
from dyn_cli.processing.tokenizer.loading import decoder_of, load_tokenizer

PROMPT_END_TOKENS = 16


def default_postprocessor(card: ModelCard) -> Postprocessor:
    tokenizer = load_tokenizer(card)
    added = tokenizer.get_added_tokens_decoder()
    special = {n: token.content for n, token in added.items() if token.special}
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    return ParsingPostprocessor(card, decode, special, joins_bytes=decoder_of(card) == "ByteLevel")


class ParsingPostprocessor:
    def __init__(
        self,
        card: ModelCard,
        decode: Callable[[list[int]], str],
        special: Mapping[int, str],
        *,
        joins_bytes: bool = False,
    ) -> None:
        """`decode` must keep special tokens."""
        self._decode = decode
        self._alone = TokenTexts(decode) if joins_bytes else None
        self._tool_format = get_tool_format(card.tool_parser)
        self._reasoning_format = get_reasoning_format(card.reasoning_parser)

        def all_but_markers(*formats: object) -> frozenset[int]:
            markup = "\0".join(literals(formats))
            return frozenset(n for n, text in special.items() if text not in markup)

        self._skipped_in_text = all_but_markers()
        self._skipped_in_chat = all_but_markers(self._reasoning_format)
        self._skipped_with_tools = all_but_markers(self._reasoning_format, self._tool_format)

    def begin(self, request: Request) -> "ParsedOutputStream":
        chat, decoding = request.chat, request.decoding
        if chat is None:
            parser, skipped = OutputParser(decoding), self._skipped_in_text
        else:
            chat = replace(chat, reasoning_open=self._reasoning_is_open(request, chat))
            tools = self._tool_format if chat.tools else None
            parser = build_output_parser(decoding, chat, tools, self._reasoning_format)
            skipped = self._skipped_with_tools if tools else self._skipped_in_chat
        detokenizer = Detokenizer(
            self._decode,
            request.token_ids,
            skipped if decoding.skip_special_tokens else (),
            self._alone,
        )
        return ParsedOutputStream(request, detokenizer, parser)

    def _reasoning_is_open(self, request: Request, chat: ChatContext) -> bool:
        if not isinstance(block := self._reasoning_format, ThinkTagFormat):
            return bool(chat.reasoning_open)
        return block.is_open_in(chat, lambda: self._decode(request.token_ids[-PROMPT_END_TOKENS:]))


class ParsedOutputStream:
    def __init__(self, request: Request, detokenizer: Detokenizer, parser: OutputParser) -> None:
        keep_stop = request.decoding.include_stop_str_in_output
        self._detokenizer = detokenizer
        self._parser = parser
        self._is_plain = parser.is_plain
        self._silent_ids = () if keep_stop else request.sampling.stop_token_ids
        self._unarmed_tokens = request.sampling.min_tokens

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        if self._is_plain and not finish and len(token_ids) == 1:  # most of all steps
            return Delta(token_ids, self._detokenizer.push(token_ids[0]))
        # Token by token, so that the count of tokens used does not depend on their chunking.
        for used, token_id in enumerate(token_ids, 1):
            if finish == "stop" and used == len(token_ids) and token_id in self._silent_ids:
                break
            self._unarmed_tokens -= 1
            if self._feed(self._detokenizer.push(token_id)):
                return self._parser.take(token_ids[:used], "stop")
        if finish:
            self._feed(self._detokenizer.flush())
        return self._parser.take(token_ids, finish)

    def _feed(self, text: str) -> bool:
        return self._parser.feed(text, may_stop=self._unarmed_tokens < 0)
