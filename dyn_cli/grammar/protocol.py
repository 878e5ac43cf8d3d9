"""What dyn needs of a grammar library, split by lifetime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from dyn_cli.core.grammar import GrammarRule

EVERY_LIBRARY = "every library"
"""The `param` of a refusal for which no other library need be asked."""
CACHED_GRAMMARS = 64
MAX_JSON_SPACE = 16  # in one run; without a limit, a model that is lost writes nothing else


@dataclass(frozen=True, slots=True, kw_only=True)
class GrammarVocabulary:
    """Each library loads the form that it needs. Both may raise `ConfigError`."""

    size: int
    """The width of the logits."""
    eos_token_ids: tuple[int, ...]
    tokenizer_json: Callable[[], str]
    transformers_tokenizer: Callable[[], Any]

    def new_mask(self) -> bytearray:
        """A bit for each token, the lowest first, in whole words of 32."""
        return bytearray(-(-self.size // 32) * 4)


class GrammarMatcher(Protocol):
    """One per request. After `EngineError` or a refused token, it is of no further use."""

    def fill(self, mask: bytearray) -> None:
        """Sets the bits of the tokens that may come next, and clears the others."""

    def accept(self, token_id: int) -> bool: ...

    @property
    def is_finished(self) -> bool:
        """The tokens so far are a whole answer, though a longer one may exist."""


class GrammarLibrary(Protocol):
    """One per engine. Both methods raise `InvalidRequest`."""

    def translate(self, rule: GrammarRule) -> str:
        """The source of a `Grammar`. Refuses whatever this library would ignore."""

    def compile(self, source: str) -> GrammarMatcher:
        """Slow, unless the source is one of the last `CACHED_GRAMMARS`."""
