"""Squares an engine's own setting for its grammar backend with dyn's."""

from dyn_cli.backends.vocabulary import has_tokenizer_json
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.grammar import GRAMMAR_BACKENDS, GrammarBackend


def grammar_backends(launch: EngineLaunch, flag: str, named: str | None) -> list[GrammarBackend]:
    """The best first. `named` is what the user gave the engine's `flag`, under dyn's name."""
    allowed = list(launch.grammar_backends)
    if named is None:
        # Engines fail to start llguidance on any other kind of tokenizer.
        is_plain = has_tokenizer_json(launch.card) and launch.card.tokenizer_mode in ("auto", "hf")
        return allowed if is_plain or len(allowed) == 1 else allowed[1:]
    if named not in GRAMMAR_BACKENDS:
        raise ConfigError(
            f"{flag}: dyn knows what only {' and '.join(GRAMMAR_BACKENDS)} enforce, and not "
            f"{named}. Use --dyn-grammar-backend."
        )
    if named not in allowed:
        raise ConfigError(
            f"{flag} names {named}, which --dyn-grammar-backend rules out or which is not "
            "installed. Use --dyn-grammar-backend alone."
        )
    return [named]
