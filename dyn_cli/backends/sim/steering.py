"""Makes up an answer that fits a grammar: words while it allows them, then a short way out."""

from collections.abc import Callable

from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import Request
from dyn_cli.grammar.libraries import Libraries, advance, next_tokens
from dyn_cli.grammar.protocol import Matcher
from dyn_cli.processing.parsing.formats import reasoning_format

Encode = Callable[[str], list[int]]


class Steering:
    def __init__(
        self,
        matcher: Matcher,
        grammars: Libraries,
        request: Request,
        card: ModelCard,
        encode: Encode,
    ) -> None:
        self._matcher = matcher
        self._vocabulary = grammars.vocabulary
        # The quote comes first, since a string would take the others for ever.
        self._exits = [*grammars.vocabulary.eos_token_ids, *(encode(c)[-1] for c in '"}],')]
        # It always thinks where it may, since it could not tell if it had begun by chance.
        self._opening: list[int] = []
        self._closing: list[int] = []
        is_open = request.chat.reasoning_open if request.chat else None
        if is_open is not None and (thinking := reasoning_format(card.reasoning_parser)):
            self._opening = [] if is_open else encode(thinking.open)
            self._closing = encode(thinking.close)

    def next_token(self, word: int, checksum: int, *, wraps_up: bool) -> int:
        allowed = int.from_bytes(next_tokens(self._matcher, self._vocabulary), "little")
        if self._opening:
            wanted = [self._opening.pop(0)]
        elif wraps_up and self._closing:
            wanted = [self._closing.pop(0)]
        else:
            wanted = self._exits if wraps_up else [word, *self._exits]
        token_id = next((n for n in wanted if allowed >> n & 1), None)
        if token_id is None:
            skipped = checksum % allowed.bit_length()
            rest = allowed >> skipped
            token_id = skipped + (rest & -rest).bit_length() - 1
        advance(self._matcher, token_id)
        return token_id


def check_script(matcher: Matcher, script: list[int]) -> None:
    taken = next((n for n, token_id in enumerate(script) if not matcher.accept(token_id)), None)
    if taken is not None or not matcher.is_finished:
        fault = "it ends too soon" if taken is None else f"its token {taken + 1} is ruled out"
        raise InvalidRequest(
            f"dyn.sim.reply does not have the shape that this request asks for: {fault}.",
            "dyn.sim.reply",
        )
