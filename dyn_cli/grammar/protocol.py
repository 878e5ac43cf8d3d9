"""The interface to a grammar library: one object per engine, and one matcher per sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from dyn_cli.core.grammar import GrammarRule

REJECTED_BY_ALL_LIBRARIES = "every library"
"""The `param` of an `InvalidRequest` that every library would raise, so no other need be tried."""
MAX_CACHED_GRAMMARS = 64
MAX_JSON_WHITESPACE = 16
"""The longest run of whitespace in JSON. With no limit, a confused model may write nothing else."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GrammarVocabulary:
    """A model's vocabulary, with a loader for each form that a library needs.

    The loaders may raise `ConfigError`.
    """

    size: int
    """The width of the logits, which may exceed the tokenizer's size."""
    eos_token_ids: tuple[int, ...]
    load_tokenizer_json: Callable[[], str]
    load_transformers_tokenizer: Callable[[], Any]

    def allocate_mask(self) -> bytearray:
        """Return an empty token mask: one bit per token, lowest first, in whole 32-bit words."""
        return bytearray((self.size + 31) // 32 * 4)


class GrammarMatcher(Protocol):
    """One sequence's position in a grammar. Unusable after an `EngineError` or a rejected token."""

    def fill_mask(self, mask: bytearray) -> None:
        """Set the bits of the tokens that may come next, and clear the others."""

    def accept(self, token_id: int) -> bool:
        """Advance past a token, or return False if the grammar does not allow it here."""

    @property
    def is_finished(self) -> bool:
        """Whether the tokens so far are a complete match. A longer match may also exist."""


class GrammarLibrary(Protocol):
    """A grammar library, set up for one vocabulary. Both methods may raise `InvalidRequest`."""

    def translate(self, rule: GrammarRule) -> str:
        """Return the rule in the library's own syntax, as the source of a `Grammar`.

        A rule is rejected if the library would silently ignore any part of it.
        """

    def compile(self, source: str) -> GrammarMatcher:
        """Return a new matcher. Slow, unless the source is among the last `MAX_CACHED_GRAMMARS`."""
