"""Runs an engine's own argparse parser, and turns its exit into a `ConfigError`."""

import argparse
import difflib
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from dyn_cli.config.options import OPTIONS, is_dyn_option
from dyn_cli.core.backend import Backend, Refused
from dyn_cli.core.errors import ConfigError

_SHOWN_CHOICES = 12


def parse_arguments(
    parser: argparse.ArgumentParser, args: Sequence[str], engine: str
) -> argparse.Namespace:
    actions = parser._option_string_actions

    def fail(message: str) -> NoReturn:
        fix = f"`dyn serve --backend {parser.prog} --dry-run` shows what it gets, and from where."
        if unknown := re.match(r"unrecognized arguments: (\S+)", message):
            known = [*actions, *(f"--{name}" for name in OPTIONS)]
            if not unknown[1].startswith("-"):
                fix = "MODEL goes before the engine's flags."
            elif near := difflib.get_close_matches(unknown[1].partition("=")[0], known, 1, 0.81):
                fix = f"Did you mean {near[0]}?"
        raise ConfigError(f"{engine} rejects its arguments: {message.rstrip('.')}. {fix}")

    def is_idle_negation(arg: str) -> bool:
        # `flag: false` in a file arrives as --no-flag, which a plain on-switch does not have.
        switch = actions.get("--" + arg.removeprefix("--no-").replace("_", "-"))
        return arg.startswith("--no-") and isinstance(switch, argparse._StoreTrueAction)

    parser.error = fail  # type: ignore[method-assign]
    return parser.parse_args([arg for arg in args if arg in actions or not is_idle_negation(arg)])


def reject_server_flags(
    parser: argparse.ArgumentParser, parsed: argparse.Namespace, rules: Mapping[str, object]
) -> None:
    """Abbreviations, and flags after `--`, arrive here without dyn having seen them."""
    for action in parser._actions:
        name, value = action.dest.replace("_", "-"), getattr(parsed, action.dest, action.default)
        if value == action.default or str(value) == action.default:
            continue
        if is_dyn_option(name):
            raise ConfigError(f"dyn must see --{name} too. Spell it in full, before any `--`.")
        if isinstance(rule := rules.get(name), Refused):
            raise ConfigError(f"dyn does not support --{name}. {rule.reason}")


def format_flags_help(parser: argparse.ArgumentParser, backend: Backend) -> str:
    """Each flag that reaches the engine, with its first sentence."""
    lines = []
    for action in parser._actions:
        names = [flag.lstrip("-").removeprefix("no-") for flag in action.option_strings]
        is_taken = any(is_dyn_option(name) or name in backend.server_flags for name in names)
        if names and not is_taken and action.help != argparse.SUPPRESS:
            text = " ".join((action.help or "").replace("%%", "%").split()).partition(". ")[0]
            parts = [text.rstrip(".") + "."] if text else []
            if action.choices and len(choices := list(map(str, action.choices))) <= _SHOWN_CHOICES:
                parts.append(f"One of {', '.join(choices)}.")
            if action.nargs != 0 and type(action.default) in (int, float, str) and action.default:
                parts += [f"Default: {action.default}."] * (action.default != argparse.SUPPRESS)
            lines.append(f"  {', '.join(action.option_strings)}")
            lines += textwrap.wrap(
                " ".join(parts), 80, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    return "\n".join(lines)


class EngineArgumentParser(argparse.ArgumentParser):
    """For the engines that dyn runs itself. Underscores work, and abbreviations do not."""

    def __init__(self, backend: str) -> None:
        super().__init__(backend, add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)

    def read(self, args: Sequence[str]) -> argparse.Namespace:
        dashed = [re.sub(r"^--[^=]*", lambda flag: flag[0].replace("_", "-"), a) for a in args]
        return parse_arguments(self, dashed, f"The {self.prog} backend")


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        number = _number(text)
        if not (least <= number < 2**31 and number.is_integer()):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(number)

    return parse


def non_negative(text: str) -> float:
    if not 0 <= (number := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return number


def _number(text: str) -> float:
    """As in vLLM, `2k` is 2000 and `2K` is 2048."""
    scale = {"k": 1000, "K": 1024}.get(text[-1:])
    try:
        return float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        return math.nan
