"""Finds and loads the grammar libraries. Importing xgrammar can create a CUDA context."""

import asyncio
import pkgutil
import sys
import threading
from importlib.util import find_spec

from dyn_cli.core.errors import ConfigError, EngineError, InvalidRequest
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
    EVERY_LIBRARY,
    MAX_JSON_SPACE,
    GrammarLibrary,
    GrammarMatcher,
    GrammarVocabulary,
)


def find_allowed_backends(setting: str) -> tuple[GrammarBackend, ...]:
    """Those that `--dyn-grammar-backend` admits and this interpreter has. Imports none."""
    names = tuple(n for n in GRAMMAR_BACKENDS if setting in ("auto", n) and find_spec(n))
    if not names and setting != "auto":
        raise ConfigError(
            f"--dyn-grammar-backend {setting}: it is not installed for {sys.executable}. Run "
            f"`pip install {setting}` there, or leave the flag out."
        )
    return names


def load_library(
    name: GrammarBackend, vocabulary: GrammarVocabulary, max_whitespace: int = MAX_JSON_SPACE
) -> GrammarLibrary:
    load = pkgutil.resolve_name(f"dyn_cli.grammar.{name}:load")
    library: GrammarLibrary = load(vocabulary, max_whitespace)
    return library


def compute_token_mask(matcher: GrammarMatcher, vocabulary: GrammarVocabulary) -> bytearray:
    """A mask with at least one bit set."""
    matcher.fill(mask := vocabulary.new_mask())
    if mask.count(0) == len(mask):
        raise EngineError("The grammar has a dead end: no token can continue this answer.")
    return mask


def accept_token(matcher: GrammarMatcher, token_id: int) -> None:
    if not matcher.accept(token_id):
        raise EngineError("The grammar refuses a token that its own mask allowed.")


def compile_grammar(
    library: GrammarLibrary, rule: GrammarRule, vocabulary: GrammarVocabulary
) -> str:
    """The rule's source. Each shape goes alone first, as far as its own first token."""
    for part in dict.fromkeys([*iter_constraints(rule), rule]):
        where = f"in {part.label}, " if isinstance(part, JsonConstraint) and part.label else ""
        if isinstance(part, EbnfConstraint) and part.is_lark and "%json" in part.source:
            raise InvalidRequest("keywords inside %json could be skipped", EVERY_LIBRARY)
        try:
            compute_token_mask(library.compile(source := library.translate(part)), vocabulary)
        except EngineError as error:
            raise InvalidRequest(f"{where}no answer can fit it") from error
        except InvalidRequest as error:
            raise InvalidRequest(f"{where}{error}", error.param) from error
    return source


class GrammarLibraries:
    """For an engine that dyn runs itself. Each is loaded for the first request that needs it."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.vocabulary = vocabulary
        self._loaded: dict[GrammarBackend, GrammarLibrary] = {}
        self._loading = {name: threading.Lock() for name in GRAMMAR_BACKENDS}

    async def matcher(self, grammar: Grammar) -> GrammarMatcher:
        return await asyncio.to_thread(self._compile, grammar)

    def _compile(self, grammar: Grammar) -> GrammarMatcher:
        with self._loading[name := grammar.backend]:
            if name not in self._loaded:
                self._loaded[name] = load_library(name, self.vocabulary)
        return self._loaded[name].compile(grammar.source)
