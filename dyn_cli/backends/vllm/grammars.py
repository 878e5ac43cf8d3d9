"""Has vLLM enforce each request's grammar with the library that dyn chose for it."""

from collections.abc import Sequence
from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from dyn_cli.backends.common.grammars import add_end_tokens, select_grammar_backends
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.grammar import Grammar, GrammarBackend

_FLAG = "--structured-outputs-config"
_THINKING = "Use --reasoning-parser: dyn's grammars leave the thinking free."
_REFUSED = {
    "disable_additional_properties": "Set additionalProperties to false in the schema.",
    **dict.fromkeys(("reasoning_parser", "enable_in_reasoning"), _THINKING),
}


def usable_backends(launch: EngineLaunch, settings: Any) -> tuple[GrammarBackend, ...]:
    """`settings` is the engine's flag, as the user gave it."""
    for name, reason in _REFUSED.items():
        if getattr(settings, name, None):
            raise ConfigError(f"dyn does not support {_FLAG}.{name}. {reason}")
    named = {"auto": None, "guidance": "llguidance"}.get(settings.backend, settings.backend)
    return tuple(select_grammar_backends(launch, f"{_FLAG}.backend", named))


def disable_grammar_backend_check(llm: Any) -> None:
    """vLLM's own check would compile on the link's loop, and pick a library that skips keywords."""
    llm.input_processor.structured_outputs_config = None


def structured_outputs(grammar: Grammar, end_token_ids: Sequence[int]) -> Any:
    is_xgrammar = grammar.backend == "xgrammar"
    params = StructuredOutputsParams(
        **{"structural_tag" if is_xgrammar else "grammar": add_end_tokens(grammar, end_token_ids)}
    )
    params._backend = "xgrammar" if is_xgrammar else "guidance"
    return params
