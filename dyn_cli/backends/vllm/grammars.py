"""Has vLLM enforce each request's grammar with the library that dyn chose for it."""

from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from dyn_cli.backends.grammar_choice import grammar_backends
from dyn_cli.backends.server_flags import OWN_JSON
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.grammar import Grammar, GrammarBackend

_FLAG = "--structured-outputs-config"
_THINKING = "Use --reasoning-parser: dyn's grammars leave the thinking free."
_REFUSED = {
    **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), OWN_JSON),
    **dict.fromkeys(("reasoning_parser", "enable_in_reasoning"), _THINKING),
}


def usable_backends(launch: EngineLaunch, settings: Any) -> tuple[GrammarBackend, ...]:
    """`settings` is the engine's flag, as the user gave it."""
    for name, reason in _REFUSED.items():
        if getattr(settings, name, None):
            raise ConfigError(f"dyn does not support {_FLAG}.{name}. {reason}")
    named = {"auto": None, "guidance": "llguidance"}.get(settings.backend, settings.backend)
    return tuple(grammar_backends(launch, f"{_FLAG}.backend", named))


def leave_the_choice_to_dyn(llm: Any) -> None:
    """vLLM's own check would compile on the link's loop, and pick a library that skips keywords."""
    llm.input_processor.structured_outputs_config = None


def structured_outputs(grammar: Grammar) -> Any:
    is_xgrammar = grammar.backend == "xgrammar"
    params = StructuredOutputsParams(
        **{"structural_tag" if is_xgrammar else "grammar": grammar.source}
    )
    params._backend = "xgrammar" if is_xgrammar else "guidance"
    return params
