"""Finds, loads and runs the grammar libraries.

The libraries are imported lazily, because importing xgrammar can create a CUDA context.
"""

import asyncio
import pkgutil
import sys
import threading
from importlib.util import find_spec

from dyn_cli.core.errors import ConfigError, EngineError, GrammarFailed, InvalidRequest
from dyn_cli.core.grammar import (
    GRAMMAR_BACKENDS,
    EbnfConstraint,
    Grammar,
    GrammarBackend,
    GrammarRule,
    JsonConstraint,
    iter_constraints,
)
from dyn_cli.grammar.protocol import (
    MAX_JSON_WHITESPACE,
    REJECTED_BY_ALL_LIBRARIES,
    GrammarLibrary,
    GrammarMatcher,
    GrammarVocabulary,
)

_LIBRARY_CLASSES: dict[GrammarBackend, str] = {
    "llguidance": "dyn_cli.grammar.llguidance:LlguidanceLibrary",
    "xgrammar": "dyn_cli.grammar.xgrammar:XgrammarLibrary",
}


def find_allowed_backends(setting: str) -> tuple[GrammarBackend, ...]:
    """Return the installed libraries that `--dyn-grammar-backend` allows, without importing any."""
    names = tuple(
        name for name in GRAMMAR_BACKENDS if setting in ("auto", name) and find_spec(name)
    )
    if not names and setting != "auto":
        raise ConfigError(
            f"--dyn-grammar-backend {setting}: it is not installed for {sys.executable}. Run "
            f"`pip install {setting}` there, or leave the flag out."
        )
    return names


def load_library(
    name: GrammarBackend, vocabulary: GrammarVocabulary, max_whitespace: int = MAX_JSON_WHITESPACE
) -> GrammarLibrary:
    """Import a library and set it up for a vocabulary, which can take seconds."""
    library_class = pkgutil.resolve_name(_LIBRARY_CLASSES[name])
    library: GrammarLibrary = library_class(vocabulary, max_whitespace)
    return library


def compute_token_mask(matcher: GrammarMatcher, vocabulary: GrammarVocabulary) -> bytearray:
    """Return the mask of the tokens that may come next. Raises `EngineError` if there are none."""
    mask = vocabulary.allocate_mask()
    matcher.fill_mask(mask)
    if mask.count(0) == len(mask):
        raise GrammarFailed("The grammar has a dead end: no token can continue this response.")
    return mask


def accept_token(matcher: GrammarMatcher, token_id: int) -> None:
    """Advance a matcher past a token that was chosen from its mask."""
    if not matcher.accept(token_id):
        raise GrammarFailed(
            "The grammar rejected a token that its own mask allowed. It may force text that never "
            "ends."
        )


def compile_grammar(
    library: GrammarLibrary, rule: GrammarRule, vocabulary: GrammarVocabulary
) -> str:
    """Return the rule's source in the library's syntax, after checking that it compiles.

    Each constraint inside the rule is first compiled alone, as far as its first token mask. That
    lets an error name the constraint at fault, and finds one that nothing can match even if it is
    not at the start of the rule.
    """
    for part in dict.fromkeys([*iter_constraints(rule), rule]):  # the whole rule comes last
        if isinstance(part, EbnfConstraint) and part.is_lark and "%json" in part.source:
            raise InvalidRequest(
                "schema keywords inside a Lark grammar's %json could be ignored",
                REJECTED_BY_ALL_LIBRARIES,
            )
        where = f"in {part.label}, " if isinstance(part, JsonConstraint) and part.label else ""
        try:
            source = library.translate(part)
            matcher = library.compile(source)
            mask = compute_token_mask(matcher, vocabulary)
        except EngineError as error:
            raise InvalidRequest(f"{where}no output can match the grammar") from error
        except InvalidRequest as error:
            raise InvalidRequest(f"{where}{error}", error.param) from error
        any_allowed = int.from_bytes(mask, "little").bit_length() - 1
        if isinstance(part, EbnfConstraint) and not matcher.accept(any_allowed):
            raise InvalidRequest("it forces text that never ends", REJECTED_BY_ALL_LIBRARIES)
    return source


class GrammarLibraries:
    """Creates matchers for the sim and transformers backends, which apply token masks themselves.

    Each library is loaded for the first request that needs it.
    """

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.vocabulary = vocabulary
        self._loaded: dict[GrammarBackend, GrammarLibrary] = {}
        self._load_locks = {name: threading.Lock() for name in GRAMMAR_BACKENDS}

    async def create_matcher(self, grammar: Grammar) -> GrammarMatcher:
        """Compile a grammar on a thread, so that the engine's steps continue meanwhile."""
        return await asyncio.to_thread(self._compile, grammar)

    def _compile(self, grammar: Grammar) -> GrammarMatcher:
        name = grammar.backend
        with self._load_locks[name]:
            if name not in self._loaded:
                self._loaded[name] = load_library(name, self.vocabulary)
        return self._loaded[name].compile(grammar.source)
