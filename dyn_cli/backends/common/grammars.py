"""Structured output for the adapters: the grammar backend, its vocabulary and the end tokens."""

from collections.abc import Sequence

from dyn_cli.backends.common.vocabulary import has_tokenizer_json
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.grammar import GRAMMAR_BACKENDS, Grammar, GrammarBackend


def select_grammar_backends(
    launch: EngineLaunch, flag: str, named: str | None
) -> list[GrammarBackend]:
    """Return the grammar backends that the engine may use, in order of preference.

    `flag` is the engine's own flag for choosing one. `named` is the backend that the user passed to
    that flag, translated to dyn's name for it, or None.
    """
    allowed = list(launch.grammar_backends)
    if named is None:
        # Engines can start llguidance, which comes first, only on an ordinary tokenizer.json.
        is_plain = has_tokenizer_json(launch.card) and launch.card.tokenizer_mode in ("auto", "hf")
        return allowed if is_plain or len(allowed) == 1 else allowed[1:]
    if named not in GRAMMAR_BACKENDS:
        raise ConfigError(
            f"{flag}: dyn supports only the grammar backends {' and '.join(GRAMMAR_BACKENDS)}, "
            f"not {named}. Choose one with --dyn-grammar-backend."
        )
    if named not in allowed:
        raise ConfigError(
            f"{flag} names {named}, which is not installed or which --dyn-grammar-backend rules "
            "out. Choose the grammar backend with --dyn-grammar-backend alone."
        )
    return [named]


def add_end_tokens(grammar: Grammar, end_token_ids: Sequence[int]) -> str:
    """Return the grammar's source, changed so that any of the model's end tokens may finish it.

    An engine's llguidance matcher may know only the tokenizer's end token, while Gemma and GLM end
    a turn with others. Those would be masked, and free text would run on to `max_tokens`.
    """
    if grammar.backend != "llguidance" or len(end_token_ids) < 2:
        return grammar.source
    start_rule, _, definitions = grammar.source.partition("\n")
    end_tokens = " | ".join(f"<[{token_id}]>" for token_id in end_token_ids)
    return f"{start_rule} ({end_tokens})?\n{definitions}"
