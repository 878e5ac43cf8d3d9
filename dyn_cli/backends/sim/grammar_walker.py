"""Makes up an answer that fits a grammar: words while it allows them, then a short way out."""

import string
from collections.abc import Callable

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Request
from dyn_cli.grammar.libraries import GrammarLibraries, accept_token, compute_token_mask
from dyn_cli.grammar.protocol import GrammarMatcher
from dyn_cli.processing.parsers.formats import get_reasoning_format
from dyn_cli.processing.structured_output.markup import get_call_markup

Encode = Callable[[str], list[int]]


class GrammarWalker:
    def __init__(
        self,
        matcher: GrammarMatcher,
        grammars: GrammarLibraries,
        request: Request,
        card: ModelCard,
        encode: Encode,
    ) -> None:
        self._matcher = matcher
        self._vocabulary = grammars.vocabulary
        # The quote comes first, since a string would take the others for ever.
        self._exits = [*grammars.vocabulary.eos_token_ids, *(encode(c)[-1] for c in '"}],')]
        self._quote, self._quotes = encode('"')[-1], 0
        # A longer token could run on into markup that begins something new.
        self._characters = sum({1 << encode(c)[-1] for c in string.printable.strip()})
        markup = get_call_markup(card.tool_parser, "")
        self._end_tag = encode(markup.tags.after_value) if markup and markup.tags else []
        # It always thinks where it may, since it could not tell if it had begun by chance.
        self._next: list[int] = []
        self._closing: list[int] = []
        is_open = request.chat.reasoning_open if request.chat else None
        if is_open is not None and (thinking := get_reasoning_format(card.reasoning_parser)):
            self._next = [] if is_open else encode(thinking.open)
            self._closing = encode(thinking.close)

    def next_token(self, word: int, checksum: int, *, wraps_up: bool) -> int:
        allowed = int.from_bytes(compute_token_mask(self._matcher, self._vocabulary), "little")
        if self._next:
            wanted = [self._next.pop(0)]
        elif wraps_up and self._closing:
            wanted = [self._closing.pop(0)]
        else:
            wanted = self._exits if wraps_up else [word, *self._exits]
        token_id = next((n for n in wanted if allowed >> n & 1), None)
        if token_id is None:
            token_id = _any_of(allowed & self._characters or allowed, checksum)
        self._quotes = self._quotes + 1 if token_id == self._quote else 0
        if self._quotes == 3:  # this is no JSON string, so only a tag ends it
            self._next += self._end_tag
        accept_token(self._matcher, token_id)
        return token_id


def _any_of(bits: int, checksum: int) -> int:
    skipped = checksum % bits.bit_length()
    rest = bits >> skipped
    return skipped + (rest & -rest).bit_length() - 1


def check_script(matcher: GrammarMatcher, script: list[int]) -> None:
    taken = next((n for n, token_id in enumerate(script) if not matcher.accept(token_id)), None)
    if taken is not None or not matcher.is_finished:
        fault = "it ends too soon" if taken is None else f"its token {taken + 1} is ruled out"
        raise InvalidRequest(
            f"dyn.sim.reply does not have the shape that this request asks for: {fault}.",
            "dyn.sim.reply",
        )
