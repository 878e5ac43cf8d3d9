"""Parses, describes and rejects an engine's command-line flags.

argparse exits when it finds a mistake. The parsers here raise `ConfigError` instead.
"""

import argparse
import difflib
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from dyn_cli.config.options import OPTIONS, is_dyn_option
from dyn_cli.core.backend import Backend, Needless, Refused
from dyn_cli.core.errors import ConfigError

_MAX_CHOICES_IN_HELP = 12
_HELP_INDENT = " " * 6


def parse_arguments(
    parser: argparse.ArgumentParser, args: Sequence[str], engine: str
) -> argparse.Namespace:
    """Parse `args` with an engine's own parser, whose `prog` must be the backend's name.

    `engine` is the subject of the error message, such as "vLLM".
    """
    actions = parser._option_string_actions

    def raise_config_error(message: str) -> NoReturn:
        fix = _suggest_fix(message, parser)
        raise ConfigError(f"{engine} rejects its arguments: {message.rstrip('.')}. {fix}")

    def is_redundant_negation(arg: str) -> bool:
        # `flag: false` in a config file arrives as `--no-flag`. A `store_true` flag has no such
        # spelling, and is off by default anyway.
        action = actions.get("--" + arg.removeprefix("--no-").replace("_", "-"))
        return arg.startswith("--no-") and isinstance(action, argparse._StoreTrueAction)

    parser.error = raise_config_error  # type: ignore[method-assign]
    return parser.parse_args(
        [arg for arg in args if arg in actions or not is_redundant_negation(arg)]
    )


def _suggest_fix(message: str, parser: argparse.ArgumentParser) -> str:
    """Return a sentence that tells the user how to fix the error that argparse reported."""
    unrecognized = re.match(r"unrecognized arguments: (\S+)", message)
    if unrecognized:
        argument = unrecognized[1]
        if not argument.startswith("-"):
            return "MODEL goes before the engine's flags."
        known_flags = [*parser._option_string_actions, *(f"--{name}" for name in OPTIONS)]
        similar = difflib.get_close_matches(argument.partition("=")[0], known_flags, 1, 0.81)
        if similar:
            return f"Did you mean {similar[0]}?"
    return (
        f"`dyn serve --backend {parser.prog} --dry-run` shows the engine's arguments and where "
        "each one was set."
    )


def reject_server_flags(
    parser: argparse.ArgumentParser, parsed: argparse.Namespace, rules: Mapping[str, object]
) -> None:
    """Raise `ConfigError` if the engine received one of dyn's options, or a flag that dyn rejects.

    The launcher filters both by name, but it does not recognize abbreviations or look after `--`.
    `rules` is the backend's `server_flags`.
    """
    for action in parser._actions:
        name, value = action.dest.replace("_", "-"), getattr(parsed, action.dest, action.default)
        if value == action.default or str(value) == action.default:
            continue
        if is_dyn_option(name):
            raise ConfigError(f"dyn must see --{name} too. Spell it in full, before any `--`.")
        rule = rules.get(name)
        if isinstance(rule, Refused):
            raise ConfigError(f"dyn does not support --{name}. {rule.reason}")


def format_flags_help(parser: argparse.ArgumentParser, backend: Backend) -> str:
    """Return short help for each flag that dyn passes through to the engine."""
    lines = []
    for action in parser._actions:
        names = [flag.lstrip("-").removeprefix("no-") for flag in action.option_strings]
        handled_by_dyn = any(is_dyn_option(name) or name in backend.server_flags for name in names)
        if names and not handled_by_dyn and action.help != argparse.SUPPRESS:
            lines.append(f"  {', '.join(action.option_strings)}")
            lines += textwrap.wrap(
                _summarize_flag(action),
                width=80,
                initial_indent=_HELP_INDENT,
                subsequent_indent=_HELP_INDENT,
            )
    return "\n".join(lines)


def _summarize_flag(action: argparse.Action) -> str:
    """Return the first sentence of a flag's help, followed by its choices and its default."""
    sentences = []
    first_sentence = " ".join((action.help or "").replace("%%", "%").split()).partition(". ")[0]
    if first_sentence:
        sentences.append(first_sentence.rstrip(".") + ".")
    choices = [str(choice) for choice in action.choices or ()]
    if 0 < len(choices) <= _MAX_CHOICES_IN_HELP:
        sentences.append(f"One of {', '.join(choices)}.")
    default, takes_value = action.default, action.nargs != 0
    is_plain_value = type(default) in (int, float, str) and default != argparse.SUPPRESS
    if takes_value and is_plain_value and default:
        sentences.append(f"Default: {default}.")
    return " ".join(sentences)


class EngineArgumentParser(argparse.ArgumentParser):
    """The parser of a backend whose flags dyn defines itself.

    Flags may be spelled with underscores, as in vLLM, but may not be abbreviated.
    """

    def __init__(self, backend: str) -> None:
        super().__init__(backend, add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)

    def read(self, args: Sequence[str]) -> argparse.Namespace:
        """Parse `args`, raising `ConfigError` where `parse_args` would exit."""
        dashed = [re.sub(r"^--[^=]*", lambda flag: flag[0].replace("_", "-"), arg) for arg in args]
        return parse_arguments(self, dashed, f"The {self.prog} backend")


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    """Return an argparse `type` for 32-bit integers of at least `minimum`."""

    def parse_integer(text: str) -> int:
        number = _parse_number(text)
        if not (minimum <= number < 2**31 and number.is_integer()):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {minimum} or more")
        return int(number)

    return parse_integer


def parse_non_negative(text: str) -> float:
    """Parse a finite number of at least 0, as an argparse `type`."""
    number = _parse_number(text)
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return number


def _parse_number(text: str) -> float:
    """Parse a number in which, as in vLLM, `2k` is 2000 and `2K` is 2048.

    Anything else gives NaN, which fails every range check.
    """
    scale = {"k": 1000, "K": 1024}.get(text[-1:])
    try:
        return float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        return math.nan


# Reasons for rejecting a flag of an engine's own server, shared by the adapters' `server_flags`
# tables. The user reads each one after "dyn does not support --FLAG."
NOT_SUPPORTED_YET = "Leave it out: dyn lacks that feature so far."
SINGLE_HOST_ONLY = "Each worker runs a whole engine on this host. Add workers with --dyn-workers."
DYN_PLACES_RANKS = (
    "Spread one engine over hosts with --nnodes, and add replicas with --dyn-workers."
)
NO_SUCH_ROUTE = "It configures an HTTP route that dyn does not serve."
DYN_ASSIGNS_GPUS = "dyn assigns GPUs to each worker. Choose them with --dyn-gpus."
DYN_NEEDS_KV_EVENTS = (
    "Leave it out: the engine has only one KV event publisher, and dyn's router needs it."
)
NO_MIDDLEWARE = (
    "dyn writes tokens straight to the socket, which bypasses ASGI middleware. Use a proxy."
)
NO_DISAGGREGATION = "dyn splits only prefill from decode, with --dyn-prefill-workers."


def assign_to_flags(rule: Needless | Refused, names: str) -> dict[str, Needless | Refused]:
    """Return `server_flags` entries that give one rule to each of the space-separated `names`."""
    return dict.fromkeys(names.split(), rule)
