"""Keeps a sequence's grammar up to date, without letting a slow grammar delay the whole batch."""

import time
from concurrent.futures import ThreadPoolExecutor

from dyn_cli.backends.batching.scheduler import ScheduledSequence
from dyn_cli.core.errors import EngineError
from dyn_cli.grammar.libraries import accept_token, compute_token_mask
from dyn_cli.grammar.protocol import GrammarMatcher, GrammarVocabulary

_MAX_INLINE_S = 0.005
_SLOW_GRAMMAR_THREAD = ThreadPoolExecutor(1, "slow-grammars")


class TokenMasks:
    """The tokens that one sequence's grammar allows next.

    A mask is computed inside the step as long as that is quick. After a slow one, the next is
    computed on a thread, and the sequence sits out the steps until it is there.
    """

    def __init__(
        self, seq: ScheduledSequence, matcher: GrammarMatcher, vocabulary: GrammarVocabulary
    ) -> None:
        """This computes the first mask, so call it on a thread."""
        self._seq = seq
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._next: bytearray | EngineError = bytearray()
        self._is_slow = False
        self._update(None)

    @property
    def is_ready(self) -> bool:
        return not self._seq.is_paused

    def get(self) -> bytearray:
        """Return the next token's mask, which must be ready. Raise if the grammar has failed."""
        if isinstance(self._next, EngineError):
            raise self._next
        return self._next

    def advance(self, token_id: int) -> None:
        """Move past a token that was chosen from the mask."""
        if token_id in self._vocabulary.eos_token_ids:  # a matcher has no mask after its end
            return
        if self._is_slow:
            self._seq.is_paused = True
            _SLOW_GRAMMAR_THREAD.submit(self._update, token_id)
        else:
            self._update(token_id)

    def advance_now(self, token_id: int) -> None:
        """Do as `advance` does, but on the caller's thread. Raise if the token is not allowed."""
        accept_token(self._matcher, token_id)
        self._update(None)

    def _update(self, token_id: int | None) -> None:
        started_at = time.thread_time()
        try:
            if token_id is not None:
                accept_token(self._matcher, token_id)
            self._next = compute_token_mask(self._matcher, self._vocabulary)
        except EngineError as error:
            self._next = error
        except Exception as error:  # the libraries raise no narrower type
            self._next = EngineError(f"The grammar library failed: {error}")
        self._is_slow = time.thread_time() - started_at > _MAX_INLINE_S
        self._seq.is_paused = False
