"""Chooses the sim backend's tokens for a request with structured output."""

import string
from collections.abc import Callable

from dyn_cli.backends.batching.token_masks import TokenMasks
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Request
from dyn_cli.grammar.protocol import GrammarMatcher, GrammarVocabulary
from dyn_cli.processing.parsers.formats import resolve_call_markup, resolve_reasoning_format
from dyn_cli.processing.structured_output.parameters import TaggedParameter, list_value_forms


class GrammarWalker:
    """Generates output that matches a grammar: words where it allows them, then a quick ending.

    Sets of token ids are held as the bits of an integer.
    """

    def __init__(
        self,
        masks: TokenMasks,
        vocabulary: GrammarVocabulary,
        request: Request,
        card: ModelCard,
        encode: Callable[[str], list[int]],
        reply_tokens: int,
    ) -> None:
        """After `reply_tokens` tokens, the walker closes whatever is open."""
        self._min_tokens = request.sampling.min_tokens
        self._reply_tokens = max(reply_tokens, self._min_tokens)
        self._stop_tokens = sum({1 << token_id for token_id in request.sampling.stop_token_ids})
        self.masks = masks
        # The quotation mark precedes the other punctuation, which a string would accept forever.
        self._closing_tokens = [*vocabulary.eos_token_ids, *(encode(c)[-1] for c in '"}],')]
        self._quote_token = encode('"')[-1]
        self._consecutive_quotes = 0
        # Single characters are the safe fallback: a longer token could run on into markup that
        # opens something new.
        self._single_characters = sum({1 << encode(c)[-1] for c in string.printable.strip()})
        self._argument_end_tag = [token for text in _list_text_ends(card) for token in encode(text)]
        self._queued_tokens: list[int] = []
        self._reasoning_end: list[int] = []
        # The walker opens a reasoning block whenever the request allows one. Otherwise it could
        # open one by chance, and would not know that it has to close it.
        is_open = request.chat.reasoning_open if request.chat else None
        reasoning_format = resolve_reasoning_format(card)
        if is_open is not None and reasoning_format:
            self._queued_tokens = [] if is_open else encode(reasoning_format.open)
            self._reasoning_end = encode(reasoning_format.close)

    def choose_token(self, word_id: int, checksum: int, position: int) -> int:
        """Return the token for this position in the output.

        The token is `word_id` if the grammar allows that, unless it is time to close whatever is
        open. `checksum` seeds the choice when no preferred token is allowed.
        """
        allowed = int.from_bytes(self.masks.get(), "little")
        if position < self._min_tokens:
            allowed = allowed & ~self._stop_tokens or allowed
        if self._queued_tokens:
            preferred = [self._queued_tokens.pop(0)]
        elif position < self._reply_tokens:
            preferred = [word_id, *self._closing_tokens]
        elif self._reasoning_end:
            preferred = [self._reasoning_end.pop(0)]
        else:
            preferred = self._closing_tokens
        token_id = next((token for token in preferred if allowed >> token & 1), None)
        if token_id is None:
            token_id = _pick_set_bit(allowed & self._single_characters or allowed, checksum)
        return token_id

    def forget_plans(self) -> None:
        """Drop the markup that was still to be written, because the output took another turn."""
        self._queued_tokens, self._reasoning_end = [], []

    def record(self, token_id: int) -> None:
        """Note the token that was generated. The caller advances `masks` past it."""
        is_quote = token_id == self._quote_token
        self._consecutive_quotes = self._consecutive_quotes + 1 if is_quote else 0
        if self._consecutive_quotes == 3:
            # JSON never has three in a row, so this is a tool argument that only a tag can end.
            self._queued_tokens += self._argument_end_tag


def _list_text_ends(card: ModelCard) -> list[str]:
    """Return the texts that end an unquoted argument, one after another, if the format has such."""
    markup = resolve_call_markup(card)
    if not (markup and markup.arguments):
        return []
    (value,) = list_value_forms(markup.arguments, "", TaggedParameter(required=True, form="text"))
    # The next tag has to begin too, or the grammar would let the text go on.
    return [value.text_end, "<"] if value.continuation else [value.text_end]


def _pick_set_bit(bits: int, seed: int) -> int:
    """Return the index of the first set bit at or after a position that `seed` chooses."""
    start = seed % bits.bit_length()
    rest = bits >> start
    return start + (rest & -rest).bit_length() - 1


def check_scripted_reply(matcher: GrammarMatcher, token_ids: list[int], origin: str) -> None:
    """Raise `InvalidRequest` unless the tokens of the reply from `origin` match the grammar."""

    def build_error(reason: str) -> InvalidRequest:
        return InvalidRequest(
            f"{origin} does not match this request's structured output constraint: {reason}.",
            origin if origin.startswith("dyn.") else None,
        )

    for number, token_id in enumerate(token_ids, 1):
        if not matcher.accept(token_id):
            raise build_error(f"the grammar rejects its token {number}")
    if not matcher.is_finished:
        raise build_error("it ends too soon")
